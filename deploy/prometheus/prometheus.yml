# For docker-compose.yml. See docs/monitoring.md.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

# Compose's DNS answers a service's name with the address of every replica.
scrape_configs:
  - job_name: gateway
    dns_sd_configs: [{ names: [gateway], type: A, port: 8000, refresh_interval: 10s }]
  - job_name: pipeline
    dns_sd_configs: [{ names: [pipeline], type: A, port: 9400, refresh_interval: 10s }]
  - job_name: engine
    dns_sd_configs: [{ names: [engine], type: A, port: 9400, refresh_interval: 10s }]
  - job_name: dispatcher
    dns_sd_configs: [{ names: [dispatcher], type: A, port: 9400, refresh_interval: 10s }]
