apiVersion: v1
kind: Pod
metadata:
  name: payments
  namespace: default
  labels:
    app: payments
spec:
  containers:
  - name: app
    image: payments
    ports:
    - containerPort: 8110
---
apiVersion: v1
kind: Service
metadata:
  name: payments
  namespace: default
spec:
  selector:
    app: payments
  ports:
  - name: http
    port: 8110
