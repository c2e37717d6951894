# Traefik's routes for the replicas of one machine. REPLICAS lists their gateways as HOST:PORT, separated by spaces.
http:
  routers:
    speech:
      rule: PathPrefix(`/`)
      service: speech
      middlewares: [again]
  middlewares:
    # A request that cannot reach its replica goes to another.
    again:
      retry:
        attempts: 2
  services:
    speech:
      loadBalancer:
        healthCheck:
          path: /health/ready
          interval: 1s
        servers:
          {{- range splitList " " (env "REPLICAS") }}
          - url: http://{{ . }}
          {{- end }}
