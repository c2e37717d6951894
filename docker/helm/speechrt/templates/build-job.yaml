{{- $build := include "speechrt.build" . }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "speechrt.name" . }}-build-{{ $build }}
  labels: {{- include "speechrt.labels" (list . "build") | nindent 4 }}
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # An eviction is not the build's fault. A second run skips what is current.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    metadata:
      labels: {{- include "speechrt.labels" (list . "build") | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "speechrt.placement" . | nindent 6 }}
      containers:
        - name: build
          {{- include "speechrt.container" . | nindent 10 }}
          {{- $script := `speechrt build --out "$0" "$@" && touch "$0.built"` }}
          args: {{ include "speechrt.args" (list "sh" "-c" $script (print "/engines/" $build) "--model" .Values.model "--backend" .Values.backend "--precision" .Values.precision) }}
          env:
            - {name: HF_HOME, value: /engines/huggingface}
            {{- include "speechrt.env" . | nindent 12 }}
          volumeMounts:
            - {name: engines, mountPath: /engines}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: engines
          persistentVolumeClaim: {claimName: {{ include "speechrt.claim" (list . "engines") }}}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
