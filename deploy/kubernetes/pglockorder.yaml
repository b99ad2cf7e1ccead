# Two replicas behind a Service. Set the image to your own build of the Dockerfile, and make the secret first:
#   kubectl create secret generic pglockorder --from-literal=admin-token="$(openssl rand -hex 32)" \
#     --from-literal=upstream='postgres://watcher:PASSWORD@HOST:5432/DATABASE?sslmode=require'
# The server's leg has TLS, so clients need it too. Give the proxy a certificate (see docs/access.md):
#   kubectl create secret tls pglockorder-tls --cert=server.crt --key=server.key
apiVersion: v1
kind: ConfigMap
metadata:
  name: pglockorder
data:
  pglockorder.yaml: |
    listen: :6433
    admin: :9433
    admin_token_file: /run/secrets/pglockorder/admin-token
    tls: {cert: /run/secrets/pglockorder-tls/tls.crt, key: /run/secrets/pglockorder-tls/tls.key}
    login: password
    state: /var/lib/pglockorder/audit.json
    peers: [pglockorder-peers:9433]
    mode: shadow
    limits:
      shutdown_timeout: 25s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pglockorder
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: pglockorder}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pglockorder}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9433"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add variables named PGLOCKORDER_*
      terminationGracePeriodSeconds: 40 # more than preStop and limits.shutdown_timeout together
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: pglockorder}
      containers:
        - name: pglockorder
          image: pglockorder:VERSION
          args: [serve, --config, /etc/pglockorder/pglockorder.yaml]
          env:
            - name: PGLOCKORDER_UPSTREAM
              valueFrom:
                secretKeyRef: {name: pglockorder, key: upstream}
          ports:
            - {name: postgres, containerPort: 6433}
            - {name: admin, containerPort: 9433}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              # SIGTERM closes the port at once, so the Service must stop sending clients first.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/pglockorder, readOnly: true}
            - {name: token, mountPath: /run/secrets/pglockorder, readOnly: true}
            - {name: tls, mountPath: /run/secrets/pglockorder-tls, readOnly: true}
            - {name: state, mountPath: /var/lib/pglockorder}
      volumes:
        - name: config
          configMap: {name: pglockorder}
        - name: token
          secret:
            secretName: pglockorder
            items: [{key: admin-token, path: admin-token}]
        - name: tls
          secret: {secretName: pglockorder-tls}
        - name: state
          emptyDir: {} # the audit outlives a restart of the container, but not the pod
---
apiVersion: v1
kind: Service
metadata:
  name: pglockorder
spec:
  selector: {app.kubernetes.io/name: pglockorder}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
---
# This name gives every replica's address. One that is draining can still be party to a deadlock.
apiVersion: v1
kind: Service
metadata:
  name: pglockorder-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: pglockorder}
  ports:
    - {name: admin, port: 9433, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pglockorder
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pglockorder}
