# A KubeRay job on spot GPU nodes that come and go: kubectl apply -f rayjob.yaml
# Put in your image, your bucket and your cloud's labels for spot and on-demand nodes. The secret `s3`
# holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION. GPU nodes need NVIDIA's driver 580.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator
spec:
  # The first line starts the driver again, up to 3 times, if it is killed. It then adopts the workers.
  entrypoint: >-
    python -m orchestrator.commands.restart 3
    python -m orchestrator model.path=Qwen/Qwen3-8B data.path=s3://BUCKET/chat/
    data.seq_len=4096 train.global_batch=128 elastic.min_gpus=8 elastic.max_gpus=32
    run.dir=s3://BUCKET/runs/first
  backoffLimit: 3  # each try has a new cluster, and resumes from run.dir
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:  # it has the driver, so it must not be a spot node
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          annotations: {karpenter.sh/do-not-disrupt: "true"}
        spec:
          nodeSelector: {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: head
              image: REGISTRY/orchestrator
              envFrom: [{secretRef: {name: s3}}]
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: spot
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 120
            nodeSelector: {karpenter.sh/capacity-type: spot}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: REGISTRY/orchestrator
                # After SIGTERM, a pod has this long to finish a step and copy its state to other nodes.
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}]
                resources:  # Ray's object store, which holds the snapshots, gets 30% of the memory
                  requests: {cpu: "64", memory: 700Gi, nvidia.com/gpu: 8}
                  limits: {cpu: "64", memory: 700Gi, nvidia.com/gpu: 8}
