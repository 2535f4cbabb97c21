# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# Needs the NVIDIA Container Toolkit on the host.
x-gpu: &gpu
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  service:
    image: sircplus-serving-cuda
    build: {target: serving-cuda}
    mem_limit: ${SIRCPLUS_MEMORY:-12g} # CUDA's libraries, and more decodes at once
    environment:
      SIRCPLUS_DEVICE: cuda # refuse to start rather than run on the CPU
    deploy: *gpu

  calibrate:
    deploy: *gpu
