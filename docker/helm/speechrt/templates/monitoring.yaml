{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "speechrt.name" . }}
  labels: {{- include "speechrt.labels" (list . "serve") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "speechrt.labels" (list . "serve") | nindent 6 }}
  podMetricsEndpoints: [{port: metrics, interval: 10s}]
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "speechrt.name" . }}-dashboard
  labels:
    {{- include "speechrt.labels" (list . "dashboard") | nindent 4 }}
    grafana_dashboard: "1"
data:
  speechrt.json: {{ .Files.Get "dashboards/speechrt.json" | toJson }}
{{- end }}
