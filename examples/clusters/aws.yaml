# For Ray's cluster launcher, with spot workers. Put in your Docker image and an AMI. torch's CUDA 13
# needs NVIDIA's driver 580 or later, which Ray's default AMI lacks. This prints AWS's newest GPU AMI:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
#       /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then:
#   ray up examples/clusters/aws.yaml
#   ray dashboard examples/clusters/aws.yaml     # forwards the port 8265
#   python -m orchestrator submit elastic.max_gpus=16 run.dir=s3://BUCKET/runs/first \
#       submit.env.AWS_ACCESS_KEY_ID=... submit.env.AWS_SECRET_ACCESS_KEY=... \
#       submit.env.AWS_REGION=us-west-2
# Nothing here passes EC2's spot warning on to Ray, so a node that is taken back counts as dead.
cluster_name: orchestrator
max_workers: 4
idle_timeout_minutes: 5
provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: REGISTRY/orchestrator
  container_name: ray
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      ImageId: &ami AMI_WITH_DRIVER_580
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  spot:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      ImageId: *ami
      InstanceType: g6e.12xlarge  # 4 × L40S
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
