apiVersion: 1
datasources:
  - name: InfluxDB
    uid: lowtide-influxdb
    type: influxdb
    access: proxy
    url: http://influxdb:8086
    isDefault: true
    jsonData: {dbName: lowtide, httpMode: GET, httpHeaderName1: Authorization, timeInterval: 1m}
    secureJsonData:
      httpHeaderValue1: Token $INFLUXDB_TOKEN
  - name: Prometheus
    uid: lowtide-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
