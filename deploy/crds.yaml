# For clusters that do not have Istio's own CRDs. Generated; to write it again:
#   UPDATE_CRDS=1 cargo test --workspace --lib crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: authorizationpolicies.security.istio.io
spec:
  group: security.istio.io
  names:
    kind: AuthorizationPolicy
    plural: authorizationpolicies
    shortNames:
    - ap
    singular: authorizationpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              action:
                enum:
                - ALLOW
                - DENY
                - AUDIT
                - CUSTOM
                type: string
              provider:
                properties:
                  name:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              rules:
                items:
                  properties:
                    from:
                      items:
                        properties:
                          source:
                            properties:
                              ipBlocks:
                                items:
                                  type: string
                                type: array
                              namespaces:
                                items:
                                  type: string
                                type: array
                              notIpBlocks:
                                items:
                                  type: string
                                type: array
                              notNamespaces:
                                items:
                                  type: string
                                type: array
                              notPrincipals:
                                items:
                                  type: string
                                type: array
                              notRemoteIpBlocks:
                                items:
                                  type: string
                                type: array
                              notRequestPrincipals:
                                items:
                                  type: string
                                type: array
                              notServiceAccounts:
                                items:
                                  type: string
                                type: array
                              notTrustDomains:
                                items:
                                  type: string
                                type: array
                              principals:
                                items:
                                  type: string
                                type: array
                              remoteIpBlocks:
                                items:
                                  type: string
                                type: array
                              requestPrincipals:
                                items:
                                  type: string
                                type: array
                              serviceAccounts:
                                items:
                                  type: string
                                type: array
                              trustDomains:
                                items:
                                  type: string
                                type: array
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    to:
                      items:
                        properties:
                          operation:
                            properties:
                              hosts:
                                items:
                                  type: string
                                type: array
                              methods:
                                items:
                                  type: string
                                type: array
                              notHosts:
                                items:
                                  type: string
                                type: array
                              notMethods:
                                items:
                                  type: string
                                type: array
                              notPaths:
                                items:
                                  type: string
                                type: array
                              notPorts:
                                items:
                                  type: string
                                type: array
                              paths:
                                items:
                                  type: string
                                type: array
                              ports:
                                items:
                                  type: string
                                type: array
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    when:
                      items:
                        properties:
                          key:
                            type: string
                          notValues:
                            items:
                              type: string
                            type: array
                          values:
                            items:
                              type: string
                            type: array
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRef:
                properties:
                  group:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRefs:
                items:
                  properties:
                    group:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              action:
                enum:
                - ALLOW
                - DENY
                - AUDIT
                - CUSTOM
                type: string
              provider:
                properties:
                  name:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              rules:
                items:
                  properties:
                    from:
                      items:
                        properties:
                          source:
                            properties:
                              ipBlocks:
                                items:
                                  type: string
                                type: array
                              namespaces:
                                items:
                                  type: string
                                type: array
                              notIpBlocks:
                                items:
                                  type: string
                                type: array
                              notNamespaces:
                                items:
                                  type: string
                                type: array
                              notPrincipals:
                                items:
                                  type: string
                                type: array
                              notRemoteIpBlocks:
                                items:
                                  type: string
                                type: array
                              notRequestPrincipals:
                                items:
                                  type: string
                                type: array
                              notServiceAccounts:
                                items:
                                  type: string
                                type: array
                              notTrustDomains:
                                items:
                                  type: string
                                type: array
                              principals:
                                items:
                                  type: string
                                type: array
                              remoteIpBlocks:
                                items:
                                  type: string
                                type: array
                              requestPrincipals:
                                items:
                                  type: string
                                type: array
                              serviceAccounts:
                                items:
                                  type: string
                                type: array
                              trustDomains:
                                items:
                                  type: string
                                type: array
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    to:
                      items:
                        properties:
                          operation:
                            properties:
                              hosts:
                                items:
                                  type: string
                                type: array
                              methods:
                                items:
                                  type: string
                                type: array
                              notHosts:
                                items:
                                  type: string
                                type: array
                              notMethods:
                                items:
                                  type: string
                                type: array
                              notPaths:
                                items:
                                  type: string
                                type: array
                              notPorts:
                                items:
                                  type: string
                                type: array
                              paths:
                                items:
                                  type: string
                                type: array
                              ports:
                                items:
                                  type: string
                                type: array
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    when:
                      items:
                        properties:
                          key:
                            type: string
                          notValues:
                            items:
                              type: string
                            type: array
                          values:
                            items:
                              type: string
                            type: array
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRef:
                properties:
                  group:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRefs:
                items:
                  properties:
                    group:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: peerauthentications.security.istio.io
spec:
  group: security.istio.io
  names:
    kind: PeerAuthentication
    plural: peerauthentications
    shortNames:
    - pa
    singular: peerauthentication
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              mtls:
                properties:
                  mode:
                    enum:
                    - UNSET
                    - DISABLE
                    - PERMISSIVE
                    - STRICT
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              portLevelMtls:
                additionalProperties:
                  properties:
                    mode:
                      enum:
                      - UNSET
                      - DISABLE
                      - PERMISSIVE
                      - STRICT
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              mtls:
                properties:
                  mode:
                    enum:
                    - UNSET
                    - DISABLE
                    - PERMISSIVE
                    - STRICT
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              portLevelMtls:
                additionalProperties:
                  properties:
                    mode:
                      enum:
                      - UNSET
                      - DISABLE
                      - PERMISSIVE
                      - STRICT
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: object
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: requestauthentications.security.istio.io
spec:
  group: security.istio.io
  names:
    kind: RequestAuthentication
    plural: requestauthentications
    shortNames:
    - ra
    singular: requestauthentication
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              jwtRules:
                items:
                  properties:
                    audiences:
                      items:
                        type: string
                      type: array
                    forwardOriginalToken:
                      type: boolean
                    fromCookies:
                      items:
                        type: string
                      type: array
                    fromHeaders:
                      items:
                        properties:
                          name:
                            type: string
                          prefix:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    fromParams:
                      items:
                        type: string
                      type: array
                    issuer:
                      type: string
                    jwks:
                      type: string
                    jwksUri:
                      type: string
                    outputClaimToHeaders:
                      items:
                        properties:
                          claim:
                            type: string
                          header:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    outputPayloadToHeader:
                      type: string
                    presence:
                      enum:
                      - OPTIONAL
                      - REQUIRED
                      type: string
                    spaceDelimitedClaims:
                      items:
                        type: string
                      type: array
                    timeout:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRef:
                properties:
                  group:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRefs:
                items:
                  properties:
                    group:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              jwtRules:
                items:
                  properties:
                    audiences:
                      items:
                        type: string
                      type: array
                    forwardOriginalToken:
                      type: boolean
                    fromCookies:
                      items:
                        type: string
                      type: array
                    fromHeaders:
                      items:
                        properties:
                          name:
                            type: string
                          prefix:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    fromParams:
                      items:
                        type: string
                      type: array
                    issuer:
                      type: string
                    jwks:
                      type: string
                    jwksUri:
                      type: string
                    outputClaimToHeaders:
                      items:
                        properties:
                          claim:
                            type: string
                          header:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    outputPayloadToHeader:
                      type: string
                    presence:
                      enum:
                      - OPTIONAL
                      - REQUIRED
                      type: string
                    spaceDelimitedClaims:
                      items:
                        type: string
                      type: array
                    timeout:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              selector:
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRef:
                properties:
                  group:
                    type: string
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              targetRefs:
                items:
                  properties:
                    group:
                      type: string
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workloadentries.networking.istio.io
spec:
  group: networking.istio.io
  names:
    kind: WorkloadEntry
    plural: workloadentries
    shortNames:
    - we
    singular: workloadentry
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              address:
                type: string
              labels:
                additionalProperties:
                  type: string
                type: object
              ports:
                additionalProperties:
                  type: integer
                type: object
              serviceAccount:
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              address:
                type: string
              labels:
                additionalProperties:
                  type: string
                type: object
              ports:
                additionalProperties:
                  type: integer
                type: object
              serviceAccount:
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha3
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              address:
                type: string
              labels:
                additionalProperties:
                  type: string
                type: object
              ports:
                additionalProperties:
                  type: integer
                type: object
              serviceAccount:
                type: string
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceentries.networking.istio.io
spec:
  group: networking.istio.io
  names:
    kind: ServiceEntry
    plural: serviceentries
    shortNames:
    - se
    singular: serviceentry
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              endpoints:
                items:
                  properties:
                    address:
                      type: string
                    labels:
                      additionalProperties:
                        type: string
                      type: object
                    ports:
                      additionalProperties:
                        type: integer
                      type: object
                    serviceAccount:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              hosts:
                items:
                  type: string
                type: array
              ports:
                items:
                  properties:
                    name:
                      type: string
                    number:
                      type: integer
                    targetPort:
                      type: integer
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              resolution:
                type: string
              subjectAltNames:
                items:
                  type: string
                type: array
              workloadSelector:
                properties:
                  labels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              endpoints:
                items:
                  properties:
                    address:
                      type: string
                    labels:
                      additionalProperties:
                        type: string
                      type: object
                    ports:
                      additionalProperties:
                        type: integer
                      type: object
                    serviceAccount:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              hosts:
                items:
                  type: string
                type: array
              ports:
                items:
                  properties:
                    name:
                      type: string
                    number:
                      type: integer
                    targetPort:
                      type: integer
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              resolution:
                type: string
              subjectAltNames:
                items:
                  type: string
                type: array
              workloadSelector:
                properties:
                  labels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha3
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              endpoints:
                items:
                  properties:
                    address:
                      type: string
                    labels:
                      additionalProperties:
                        type: string
                      type: object
                    ports:
                      additionalProperties:
                        type: integer
                      type: object
                    serviceAccount:
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              hosts:
                items:
                  type: string
                type: array
              ports:
                items:
                  properties:
                    name:
                      type: string
                    number:
                      type: integer
                    targetPort:
                      type: integer
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              resolution:
                type: string
              subjectAltNames:
                items:
                  type: string
                type: array
              workloadSelector:
                properties:
                  labels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: false
    subresources:
      status: {}
