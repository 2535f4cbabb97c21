apiVersion: v1
kind: Service
metadata:
  name: sircplus
spec:
  selector:
    app.kubernetes.io/name: sircplus
  ports:
    - name: http
      port: 8080
      targetPort: http
