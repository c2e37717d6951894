{{- define "speechrt.name" -}}
{{ (contains "speechrt" .Release.Name | ternary .Release.Name (print .Release.Name "-speechrt")) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list ROOT COMPONENT). */}}
{{- define "speechrt.labels" -}}
app.kubernetes.io/name: speechrt
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
A container's whole command line goes in `args`, since `command` would skip NVIDIA's entrypoint, which fits the image's
CUDA to the node's driver. Kubernetes would expand $(NAME) in an argument, and reads $$ as $.
*/}}
{{- define "speechrt.args" -}}
{{ toStrings . | toJson | replace "$" "$$" }}
{{- end }}

{{- define "speechrt.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {allowPrivilegeEscalation: false}
resources: {{ toJson .Values.resources }}
{{- end }}

{{- define "speechrt.placement" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- end }}

{{/* Names the build Job and its folder. A Job cannot be changed, so any change to it makes a new one. */}}
{{- define "speechrt.build" -}}
{{- $inputs := pick .Values "image" "model" "backend" "precision" "env" "volumes" "volumeMounts" "resources" "nodeSelector" "tolerations" "affinity" "engines" -}}
{{ list .Chart.Version .Chart.AppVersion $inputs | toJson | sha256sum | trunc 10 }}
{{- end }}

{{/* What a replica and a batch's pod have in common: a copy of the engines of their own, and the voices. */}}
{{- define "speechrt.workerPod" -}}
{{ include "speechrt.placement" . }}
initContainers:
  - name: copy-engines
    {{- include "speechrt.container" . | nindent 4 }}
    command:
      - sh
      - -c
      - until [ -e "$0.built" ]; do echo "waiting for the build Job"; sleep 10; done; cp -R "$0/." "$1"
    args: [/engines/{{ include "speechrt.build" . }}, /model]
    volumeMounts:
      - {name: engines, mountPath: /engines, readOnly: true}
      - {name: model, mountPath: /model}
volumes:
  - {name: model, emptyDir: {}}
  - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}}
  {{- range $name := list "engines" "voices" }}
  - name: {{ $name }}
    persistentVolumeClaim: {claimName: {{ include "speechrt.claim" (list $ $name) }}}
  {{- end }}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "speechrt.workerMounts" -}}
- {name: model, mountPath: /model}
- {name: voices, mountPath: /voices}
- {name: shared-memory, mountPath: /dev/shm}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* A pod that is given a GPU, or a part of one, fails if it cannot use it. `env` may set the variable itself. */}}
{{- define "speechrt.env" -}}
{{- $hasGpu := false }}
{{- range $name, $count := .Values.resources.limits }}
{{- $hasGpu = or $hasGpu (and (hasPrefix "nvidia.com/" $name) (gt (int $count) 0)) }}
{{- end }}
{{- range .Values.env }}
{{- $hasGpu = and $hasGpu (ne .name "SPEECHRT_REQUIRE_GPU") }}
- {{ toJson . }}
{{- end }}
{{- if $hasGpu }}
- {name: SPEECHRT_REQUIRE_GPU, value: "1"}
{{- end }}
{{- end }}

{{- define "speechrt.workerEnv" -}}
- {name: SPEECHRT_VOICES, value: /voices}
{{- include "speechrt.env" . }}
{{- end }}

{{/* Takes (list ROOT NAME). */}}
{{- define "speechrt.claim" -}}
{{ (get (first .).Values (last .)).claim | default (printf "%s-%s" (include "speechrt.name" (first .)) (last .)) | quote }}
{{- end }}
