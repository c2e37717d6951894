{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "speechrt.name" $ }}
  labels: {{- include "speechrt.labels" (list $ "serve") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "speechrt.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- /* Admission keeps the queue short, so a replica that is full of playing streams shows in the second. */}}
    {{- range $name, $target := dict "speechrt_queue_depth" .queueDepth "speechrt_open_requests" .openRequests }}
    - type: Pods
      pods:
        metric: {name: {{ $name }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
