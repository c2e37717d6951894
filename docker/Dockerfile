# 26.07 is the last Triton image with TensorRT-LLM 1.2.1, the last release that builds engines.
# It is built on CUDA 13, so the host needs a driver from 580 on.
FROM nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3

WORKDIR /opt/speechrt
COPY . .
# Keeps the image's torch, TensorRT and TensorRT-LLM, and fails rather than replace one. The other packages follow
# constraints/cuda13-tensorrt-llm.txt, and include onnxruntime-gpu.
RUN ./install.sh && rm -rf /root/.cache/pip

ENV PATH=/opt/speechrt/.venv/bin:$PATH \
    SPEECHRT_HOME=/cache/engines \
    SPEECHRT_VOICES=/cache/voices \
    HF_HOME=/cache/huggingface
VOLUME /cache
EXPOSE 8000 8001 8002 8080

# The first start downloads the model and builds its engines, which needs the GPU and so cannot happen in this file.
CMD ["speechrt", "serve"]
