# Optional, and cluster-wide. docs/kubernetes.md says what these rights add. Apply it, then:
#   kubectl create clusterrolebinding nodestage-NAMESPACE --clusterrole nodestage-read-nodes \
#     --serviceaccount NAMESPACE:nodestage
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodestage-read-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get]
