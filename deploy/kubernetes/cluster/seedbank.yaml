apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seedbank
spec:
  replicas: 3
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: seedbank}
      containers:
        - name: seedbank
          args:
            - serve
            - --etcd=http://seedbank-etcd-0.seedbank-etcd:2379
            - --etcd=http://seedbank-etcd-1.seedbank-etcd:2379
            - --etcd=http://seedbank-etcd-2.seedbank-etcd:2379
            # A name and not the pod's address, since the others check it against the certificate.
            - --advertise=$(POD_NAME).seedbank-peers.$(POD_NAMESPACE).svc:50051
            - --tls-peer-ca=/etc/seedbank/tls/ca.crt
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
