# The least that nodestage needs, all within one namespace:
#   kubectl apply -n NAMESPACE -f rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodestage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodestage
rules:
  # Without `watch`, nodestage polls.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, watch, delete]
  # `create` is needed only with `admission`.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, watch, delete]
  # Code, secrets and messages reach the pods this way. A websocket needs both verbs.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # To say why a pod does not start.
  - apiGroups: [""]
    resources: [events, persistentvolumeclaims]
    verbs: [list]
  # Only with `queue`, to refuse one that does not exist.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [list]
  # Only with `admission: kueue`, to have Kueue let go of a dead node's pod.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [delete]
  # Only with `admission: appwrapper` or `mcad`.
  - apiGroups: [workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [create, list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodestage
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nodestage
subjects:
  - kind: ServiceAccount
    name: nodestage
