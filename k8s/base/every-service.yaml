apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # faults.drain_timeout, and a margin.
      terminationGracePeriodSeconds: 15
      containers:
        - name: main
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: metrics, containerPort: 9400}
          # A service is live while it downloads and compiles, however long that takes, and ready after.
          startupProbe:
            grpc: {port: 7400, service: liveness}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # faults.stuck_timeout, and a margin: a stuck service logs its stacks and exits before this.
          livenessProbe:
            grpc: {port: 7400, service: liveness}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 9
          readinessProbe:
            grpc: {port: 7400}
            periodSeconds: 3
            timeoutSeconds: 10
          volumeMounts:
            - {name: cache, mountPath: /home/tunix/.cache}
      volumes:
        - name: token
          secret: {secretName: token, defaultMode: 0440}
        # The model's files and XLA's compilations outlive a restart of the container.
        - name: cache
          emptyDir: {}
