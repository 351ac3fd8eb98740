apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: broker
  labels: {tunix-platform/role: broker}
spec:
  replicas: 1
  serviceName: broker
  # Otherwise a mended run file would wait for the broken pod to become ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {tunix-platform/name: broker}
  template:
    metadata:
      labels: {tunix-platform/name: broker, tunix-platform/role: broker}
    spec:
      serviceAccountName: broker
      containers:
        - name: main
          image: tunix-platform/broker
          args: [serve, broker, /project/run.yaml, --listen, "0.0.0.0:7400"]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# Workload Identity gives this account the use of the bucket, for episodes.archive.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: broker
---
apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  clusterIP: None
  selector: {tunix-platform/name: broker}
  ports:
    - {name: grpc, port: 7400}
