# This catalogue describes GPU types to the planner. To add or replace one, write a file in the
# same format and set `cluster.catalogue` to its path. docs/planner.md explains the fields.
#
# The numbers are the manufacturer's, without sparsity. NVLink bandwidth is the sum of both
# directions, and PCIe bandwidth is one direction. `network_gbps` is not a property of the GPU: it
# is the network bandwidth per GPU that the planner assumes unless that is configured or measured.
t4:
  product: T4
  memory_gb: 16
  tensor_tflops: 65
  memory_gb_s: 320
  pcie_gb_s: 16
  bf16: false
  cuda_cores: 2560
  tensor_cores: 320
  rt_cores: 40
  boost_mhz: 1590
  watts: 70
  slots: 1
v100:
  product: V100 SXM2
  memory_gb: 32
  tensor_tflops: 125
  memory_gb_s: 900
  nvlink_gb_s: 300
  pcie_gb_s: 16
  bf16: false
a10g:
  product: A10G
  memory_gb: 24
  tensor_tflops: 70
  memory_gb_s: 600
l4:
  product: L4
  memory_gb: 24
  tensor_tflops: 121
  memory_gb_s: 300
a40:
  product: A40
  memory_gb: 48
  tensor_tflops: 149.7
  memory_gb_s: 696
  nvlink_gb_s: 112.5
  nvlink_gpus: 2
  cuda_cores: 10752
  tensor_cores: 336
  rt_cores: 84
  boost_mhz: 1740
  watts: 300
  slots: 2
l40s:
  product: L40S
  memory_gb: 48
  tensor_tflops: 362
  memory_gb_s: 864
rtx6000_ada:
  product: RTX 6000 Ada
  memory_gb: 48
  tensor_tflops: 364  # This is derived from other published numbers.
  memory_gb_s: 960
  cuda_cores: 18176
  tensor_cores: 568
  rt_cores: 142
  boost_mhz: 2505
  watts: 300
  slots: 2
a100_40:
  product: A100 SXM4
  memory_gb: 40
  tensor_tflops: 312
  memory_gb_s: 1555
  nvlink_gb_s: 600
  network_gbps: 200
a100_80:
  product: A100 SXM4
  memory_gb: 80
  tensor_tflops: 312
  memory_gb_s: 2039
  nvlink_gb_s: 600
  network_gbps: 200
h100:
  product: H100 HBM3
  memory_gb: 80
  tensor_tflops: 989
  memory_gb_s: 3350
  nvlink_gb_s: 900
  pcie_gb_s: 64
  network_gbps: 400
h200:
  product: H200
  memory_gb: 141
  tensor_tflops: 989
  memory_gb_s: 4800
  nvlink_gb_s: 900
  pcie_gb_s: 64
  network_gbps: 400
b200:
  product: B200
  memory_gb: 180
  tensor_tflops: 2250
  memory_gb_s: 8000
  nvlink_gb_s: 1800
  pcie_gb_s: 64
  network_gbps: 400
