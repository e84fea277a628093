# A Prefect worker in the cluster, under the account of rbac.yaml. Training outlives its restarts.
# It reads PREFECT_API_URL and the stores' credentials from the Secret `nodestage-worker`, and
# finds the job files of the ConfigMap `nodestage-jobs` under /jobs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nodestage-worker
spec:
  selector:
    matchLabels: {app: nodestage-worker}
  template:
    metadata:
      labels: {app: nodestage-worker}
    spec:
      serviceAccountName: nodestage
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: registry.example.com/nodestage-worker   # built from the Dockerfile beside this file
          command: [prefect, worker, start, --pool, nodestage, --type, process]
          workingDir: /tmp
          envFrom:
            - secretRef: {name: nodestage-worker}
          env:
            - {name: HOME, value: /tmp}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: jobs, mountPath: /jobs}
      volumes:
        - name: jobs
          configMap: {name: nodestage-jobs, optional: true}
