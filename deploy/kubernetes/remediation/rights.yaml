apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: outlast-remediation
rules:
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: outlast-remediation
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: outlast-remediation}
subjects:
  - {kind: ServiceAccount, name: outlast-head}
---
# A role cannot name fields. Without this policy the account could relabel or taint any node, or fake its status.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: outlast-remediation
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    # In any namespace, so that moving Outlast to another does not lift the limits.
    - name: the-controller
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:outlast-head$')
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
  validations:
    - message: Outlast may not cordon a node of the control plane.
      expression: >-
        !('node-role.kubernetes.io/control-plane' in variables.before.metadata.?labels.orValue({}))
    - message: Outlast may change no part of a node's spec but unschedulable.
      expression: >-
        [variables.before.spec, variables.after.spec].all(spec, spec.all(key,
          key == 'unschedulable' || variables.before.spec[?key] == variables.after.spec[?key]))
    - message: Outlast may not change a node's metadata.
      expression: >-
        ['labels', 'annotations', 'finalizers', 'ownerReferences'].all(key,
          variables.before.metadata[?key] == variables.after.metadata[?key])
    - message: Outlast may change no part of a node's status but the condition OutlastHealthy.
      expression: >-
        [variables.before.status, variables.after.status].all(status, status.all(key,
          key == 'conditions' || variables.before.status[?key] == variables.after.status[?key])) &&
        variables.before.status.?conditions.orValue([]).filter(each, each.type != 'OutlastHealthy') ==
        variables.after.status.?conditions.orValue([]).filter(each, each.type != 'OutlastHealthy')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: outlast-remediation
spec:
  policyName: outlast-remediation
  validationActions: [Deny]
