{{- with .Values.batch }}
{{- if .enabled }}
{{- $args := list (required "set batch.input to a path in one of `volumeMounts`" .input) "--out" (required "set batch.out to a path in one of `volumeMounts`" .out) "--model" "/model" "--backend" $.Values.backend "--precision" $.Values.precision }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "speechrt.name" $ }}-batch-{{ list . $.Values.voices $.Values.sharedMemory (include "speechrt.build" $) | toJson | sha256sum | trunc 10 }}
  labels: {{- include "speechrt.labels" (list $ "batch") | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ .shards }}
  parallelism: {{ .parallelism }}
  backoffLimitPerIndex: 2  # a second run does only what is left, and one shard's bad rows stop no other
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    metadata:
      labels: {{- include "speechrt.labels" (list $ "batch") | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "speechrt.workerPod" $ | nindent 6 }}
      containers:
        - name: batch
          {{- include "speechrt.container" $ | nindent 10 }}
          {{- $script := `exec speechrt batch --shard "$JOB_COMPLETION_INDEX/$0" "$@"` }}
          args: {{ include "speechrt.args" (concat (list "sh" "-c" $script (int .shards)) $args .args) }}
          env: {{- include "speechrt.workerEnv" $ | nindent 12 }}
          volumeMounts: {{- include "speechrt.workerMounts" $ | nindent 12 }}
{{- end }}
{{- end }}
