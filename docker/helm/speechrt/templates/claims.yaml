{{- range $name, $volume := pick .Values "voices" "engines" }}
{{- if not $volume.claim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "speechrt.claim" (list $ $name) }}
  labels: {{- include "speechrt.labels" (list $ $name) | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
{{- end }}
