# A Ray cluster on Kubernetes, for the KubeRay operator 1.4 or later. Start it with `kubectl apply -f cluster.yaml`.
# First fill in the REPLACE values, and create the Secret that holds the token (docs/clusters.md).
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: my-project-store
spec:
  # On NFS or EFS, give the class the mount option lookupcache=positive.
  storageClassName: REPLACE
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: my-project
spec:
  rayVersion: "RAY_VERSION"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    env: &token
      - {name: RAY_AUTH_MODE, value: token}
      - name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: {name: my-project-token, key: auth_token}

  # With no CPU to offer, the head runs no trials, so none can take the cluster down.
  headGroupSpec:
    # The dashboard runs any code that it is sent, so it stays inside the Kubernetes cluster.
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec: &pod
        restartPolicy: Never
        volumes:
          - name: store
            persistentVolumeClaim: {claimName: my-project-store}
        containers:
          - &container
            name: ray
            image: REPLACE  # Ray RAY_VERSION on Python PYTHON_VERSION, with sweepfleet and your libraries
            env: *token
            volumeMounts:
              - {name: store, mountPath: /mnt/store}
            resources:
              limits: {cpu: 4, memory: 16Gi}

  workerGroupSpecs:
    # Pulls wait on the warehouse here, and not on a GPU.
    - groupName: pull
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      rayStartParams: {num-cpus: "0", resources: '"{\"pull\": 4}"'}
      template:
        spec: *pod

    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 10
      # KubeRay would offer trials the pod's whole memory limit, and the pod would be killed before they had it.
      # In bytes: 48 GiB for trials and 4 for the object store, which leaves 4 for Ray's own processes.
      rayStartParams: {memory: "51539607552", object-store-memory: "4294967296"}
      template:
        spec:
          <<: *pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *container
              resources:
                limits: {cpu: 14, memory: 56Gi, nvidia.com/gpu: 1}
