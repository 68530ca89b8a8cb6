# A Kubeflow TFJob for examples/distributed.py. It has not been run on a Kubernetes cluster.
#
# Fill in an image whose working folder is this repository, with `pip install .[examples]` done,
# and a volume claim that every node can mount. Then: kubectl apply -f distributed_tfjob.yaml
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: lenet
spec:
  runPolicy:
    # Kubeflow would leave any pod running that has not ended by itself when the job does.
    cleanPodPolicy: Running
    # This counts the restarts of all pods, and each pre-emption restarts every one.
    backoffLimit: 400
  tfReplicaSpecs:
    Chief:
      replicas: 1
      # A task that has lost another exits with code 1, which `ExitCode` would not restart.
      restartPolicy: OnFailure
      template: &task
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          # From SIGTERM to SIGKILL. One round and one checkpoint must fit in.
          terminationGracePeriodSeconds: 120
          containers:
            # Kubeflow gives TF_CONFIG to the container of this name.
            - name: tensorflow
              image: your-registry/tf-generic-adam
              # No shell, which would keep SIGTERM from Python.
              command: [python, examples/distributed.py, --checkpoint_dir=/checkpoints/lenet]
              volumeMounts:
                - name: checkpoints
                  mountPath: /checkpoints
          volumes:
            - name: checkpoints
              persistentVolumeClaim:
                claimName: your-claim
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *task
    PS:
      replicas: 1
      restartPolicy: OnFailure
      template: *task
---
# TensorFlow's servers run whatever they are sent, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lenet
spec:
  podSelector: &job
    matchLabels:
      training.kubeflow.org/job-name: lenet
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
