# Nothing reaches a pod but the services that call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: broker
spec:
  podSelector:
    matchLabels: {tunix-platform/role: broker}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: tunix-platform/role, operator: In, values: [rollout, environment, sampler, teacher, trainer, keeper]}
      ports: [{port: 7400}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: environment
spec:
  podSelector:
    matchLabels: {tunix-platform/role: environment}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: tunix-platform/role, operator: In, values: [rollout]}
      ports: [{port: 7400}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sampler
spec:
  podSelector:
    matchLabels: {tunix-platform/role: sampler}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: tunix-platform/role, operator: In, values: [rollout, sampler]}
      ports: [{port: 7400}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trainer
spec:
  podSelector:
    matchLabels: {tunix-platform/role: trainer}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: tunix-platform/role, operator: In, values: [sampler]}
      ports: [{port: 7400}]
    # Its hosts talk to each other on ports of JAX's and the TPU runtime's choosing.
    - from:
        - podSelector:
            matchExpressions:
              - {key: tunix-platform/role, operator: In, values: [trainer, pathways]}
