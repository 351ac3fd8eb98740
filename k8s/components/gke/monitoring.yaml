apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: services
spec:
  selector:
    matchExpressions:
      - {key: tunix-platform/role, operator: In, values: [broker, rollout, environment, sampler, teacher, trainer]}
  endpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector: {}
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [gmp-system, gke-gmp-system]}
      ports: [{port: 9400}]
