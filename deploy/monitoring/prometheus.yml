# Set the controller's address below. Then, in this folder:
#   (umask 077; platform dashboard --metrics-token > metrics-token)
#   prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: outlast # OutlastControllerDown looks for this name.
    authorization:
      credentials_file: metrics-token
    static_configs:
      - targets: ["127.0.0.1:8400"]
