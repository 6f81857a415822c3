apiVersion: v1
kind: Namespace
metadata:
  name: mesh-lab
  labels:
    istio-injection: enabled
---
# Both versions answer for this Service, and policies select them by their shared label.
apiVersion: v1
kind: Service
metadata:
  name: orders-v1
  namespace: mesh-lab
spec:
  selector:
    app: orders-v1
  ports:
    - name: http
      port: 80
      targetPort: 8080
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: client
  namespace: mesh-lab
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: client
  namespace: mesh-lab
spec:
  selector:
    matchLabels: { app: client }
  template:
    metadata:
      labels: { app: client }
    spec:
      serviceAccountName: client
      containers:
        - name: app
          image: curlimages/curl
          command: [sleep, infinity]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wrong-client
  namespace: mesh-lab
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wrong-client
  namespace: mesh-lab
spec:
  selector:
    matchLabels: { app: wrong-client }
  template:
    metadata:
      labels: { app: wrong-client }
    spec:
      serviceAccountName: wrong-client
      containers:
        - name: app
          image: curlimages/curl
          command: [sleep, infinity]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders-v1
  namespace: mesh-lab
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-v1
  namespace: mesh-lab
spec:
  selector:
    matchLabels: { app: orders-v1, version: v1 }
  template:
    metadata:
      labels: { app: orders-v1, version: v1 }
    spec:
      serviceAccountName: orders-v1
      containers:
        - name: app
          image: traefik/whoami
          args: [--port=8080, --verbose]
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet: { path: /health, port: 8080 }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: orders-v2
  namespace: mesh-lab
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-v2
  namespace: mesh-lab
spec:
  selector:
    matchLabels: { app: orders-v1, version: v2 }
  template:
    metadata:
      labels: { app: orders-v1, version: v2 }
    spec:
      serviceAccountName: orders-v2
      containers:
        - name: app
          image: traefik/whoami
          args: [--port=8080, --verbose]
          ports:
            - containerPort: 8080
          readinessProbe:
            httpGet: { path: /health, port: 8080 }
