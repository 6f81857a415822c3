# Listeners of your own that take their filters from rbacd. Merge them into a bootstrap:
#   envoy -c bootstrap.json --config-yaml "$(cat listeners.yaml)" --drain-time-s 10
static_resources:
  listeners:
  - name: web
    address: {socket_address: {address: 127.0.0.1, port_value: 10087}}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: web
          # Without this, /a/../b and /%62 are refused where rules look at paths, instead of being read as /b.
          normalize_path: true
          http_filters:
          - name: rbacd.http.8110 # the workload's port
            config_discovery:
              config_source: &rbacd {ads: {}, resource_api_version: V3, initial_fetch_timeout: 0s}
              type_urls: [type.googleapis.com/envoy.extensions.filters.http.filter_chain.v3.FilterChainConfig]
          - name: envoy.filters.http.router
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
          route_config:
            virtual_hosts:
            - name: app
              domains: ["*"]
              routes:
              - match: {prefix: /}
                route: {cluster: web}
  - name: database
    address: {socket_address: {address: 127.0.0.1, port_value: 10088}}
    filter_chains:
    - filters: # all five, in this order
      - name: rbacd.tcp.9000.gate
        config_discovery:
          config_source: *rbacd
          type_urls: [type.googleapis.com/envoy.extensions.filters.network.set_filter_state.v3.Config]
      - name: rbacd.tcp.9000.mark
        config_discovery: &tcp
          config_source: *rbacd
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.network.rbac.v3.RBAC
          - type.googleapis.com/envoy.extensions.filters.network.ext_authz.v3.ExtAuthz
      - {name: rbacd.tcp.9000.custom, config_discovery: *tcp}
      - {name: rbacd.tcp.9000.deny, config_discovery: *tcp}
      - {name: rbacd.tcp.9000.allow, config_discovery: *tcp}
      - name: envoy.filters.network.tcp_proxy
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
          stat_prefix: database
          cluster: database
          # Dial only once the gate has decided, which with TLS is after the handshake.
          upstream_connect_mode: ON_DOWNSTREAM_TLS_HANDSHAKE
          max_early_data_bytes: 16384
  clusters:
  - name: web
    load_assignment:
      cluster_name: web
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8110}}}}]}]
  - name: database
    load_assignment:
      cluster_name: database
      endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}}]}]
