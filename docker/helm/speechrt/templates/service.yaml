apiVersion: v1
kind: Service
metadata:
  name: {{ include "speechrt.name" . }}
  labels: {{- include "speechrt.labels" (list . "serve") | nindent 4 }}
spec:
  type: {{ .Values.serve.serviceType }}
  selector: {{- include "speechrt.labels" (list . "serve") | nindent 4 }}
  ports:
    - {name: api, port: 8080, targetPort: api}
{{- if .Values.serve.exposeTriton }}
---
# Apart, so that it stays inside the cluster whatever the other's type.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "speechrt.name" . }}-triton
  labels: {{- include "speechrt.labels" (list . "serve") | nindent 4 }}
spec:
  type: ClusterIP
  selector: {{- include "speechrt.labels" (list . "serve") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
{{- end }}
