apiVersion: v2
name: speechrt
description: Streaming speech synthesis on Triton, behind OpenAI's speech API
type: application
version: 0.1.1
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"  # for preStop's sleep, and a backoff limit for each index
