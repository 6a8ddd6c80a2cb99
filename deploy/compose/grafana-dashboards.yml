apiVersion: 1
providers:
  - name: turnbridge
    type: file
    options:
      path: /etc/dashboards
