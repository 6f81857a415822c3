//! An ADS server that does no work: it knows no Pods and compiles nothing, and only forwards each policy to the
//! sidecars that it selects. What an edit takes with it is the time of Kubernetes, gRPC and the benchmark itself.

use std::{collections::HashMap, env, net::SocketAddr, path::Path, pin::pin, process::Command, sync::Arc};

use anyhow::Result;
use envoy_types::pb::{
    envoy::{
        config::listener::v3::Listener,
        service::discovery::v3::{
            DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse, Resource,
            aggregated_discovery_service_server::{AggregatedDiscoveryService, AggregatedDiscoveryServiceServer},
        },
    },
    google::protobuf::Any,
};
use futures::{
    StreamExt, TryStreamExt,
    channel::mpsc::{UnboundedSender, unbounded},
    stream::BoxStream,
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use prost::{Message, Name};
use rbacd_testkit::{Loopback, Process, ZtunnelStream};
use tokio::net::TcpSocket;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Server, server::TcpIncoming},
};

use super::{
    marker::{Marker, Scope},
    world::App,
};

const READY_LINE: &str = "the floor is ready";
/// About the size of one port's filters.
const RESOURCE_BYTES: usize = 2048;
const BACKLOG: u32 = 65_535;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    xds_addr: SocketAddr,
}

#[derive(Default)]
struct Floor {
    policies: HashMap<Scope, HashMap<String, Resource>>,
    streams: HashMap<App, Vec<UnboundedSender<DeltaDiscoveryResponse>>>,
}

/// In a process of its own, so that its CPU and memory can be measured.
pub async fn start(kubeconfig: &Path) -> Result<(Process, SocketAddr)> {
    let address = Loopback::unique().port(15010);
    let mut command = Command::new(env::current_exe()?);
    command.args(["floor", &format!("--xds-addr={address}")]);
    let server = Process::spawn(command.env("KUBECONFIG", kubeconfig).env("NO_PROXY", "127.0.0.0/8"));
    server.wait_for_log(READY_LINE).await;
    Ok((server, address))
}

#[tokio::main]
pub async fn serve(args: &Args) -> Result<()> {
    let floor = Arc::new(Mutex::new(Floor::default()));
    let socket = TcpSocket::new_v4()?;
    socket.bind(args.xds_addr)?;
    let incoming = TcpIncoming::from(socket.listen(BACKLOG)?).with_nodelay(Some(true));
    tokio::spawn(
        Server::builder().serve_with_incoming(AggregatedDiscoveryServiceServer::new(Ads(floor.clone())), incoming),
    );

    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("security.istio.io", "v1", "AuthorizationPolicy"));
    let policies = Api::<DynamicObject>::all_with(Client::try_default().await?, &kind);
    let mut events = pin!(watcher::watcher(policies, watcher::Config::default()));
    while let Some(event) = events.try_next().await? {
        match event {
            Event::Apply(policy) | Event::InitApply(policy) => floor.lock().forward(&policy),
            Event::InitDone => eprintln!("{READY_LINE}"),
            Event::Init | Event::Delete(_) => {}
        }
    }
    Ok(())
}

impl Floor {
    fn forward(&mut self, policy: &DynamicObject) {
        let Some(marker) = Marker::all_in(policy.data["spec"].to_string().as_bytes()).pop() else { return };
        let name = format!("{:?}/{}", marker.scope, policy.metadata.name.as_deref().unwrap_or_default());
        let listener = Listener { name: format!("{:RESOURCE_BYTES$}", marker.to_string()), ..Default::default() };
        let body = Any { type_url: Listener::type_url(), value: listener.encode_to_vec() };
        let resource =
            Resource { name: name.clone(), version: marker.to_string(), resource: Some(body), ..Default::default() };
        let selected = self.streams.iter().filter(|(app, _)| marker.scope.selects(**app));
        for stream in selected.flat_map(|(_, streams)| streams) {
            _ = stream.unbounded_send(response(Listener::type_url(), vec![resource.clone()]));
        }
        self.policies.entry(marker.scope).or_default().insert(name, resource);
    }

    fn subscribe(&mut self, app: App, stream: &UnboundedSender<DeltaDiscoveryResponse>) {
        let scopes = [Scope::Root, Scope::Namespace(app.namespace), Scope::App(app)];
        let current = scopes.iter().filter_map(|scope| self.policies.get(scope)).flat_map(HashMap::values);
        _ = stream.unbounded_send(response(Listener::type_url(), current.cloned().collect()));
        self.streams.entry(app).or_default().push(stream.clone());
    }
}

fn response(type_url: String, resources: Vec<Resource>) -> DeltaDiscoveryResponse {
    DeltaDiscoveryResponse { type_url, resources, nonce: "any".to_owned(), ..Default::default() }
}

struct Ads(Arc<Mutex<Floor>>);

#[tonic::async_trait]
impl AggregatedDiscoveryService for Ads {
    type StreamAggregatedResourcesStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;
    type DeltaAggregatedResourcesStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        _: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented("the simulated sidecars speak delta"))
    }

    async fn delta_aggregated_resources(
        &self,
        request: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        let (floor, mut requests, (sender, responses)) = (self.0.clone(), request.into_inner(), unbounded());
        tokio::spawn(async move {
            let mut apps = Vec::new();
            while let Ok(Some(request)) = requests.message().await {
                // A simulated ztunnel names a Pod of each app on its node.
                if let Some(node) = request.node.filter(|_| apps.is_empty()) {
                    apps.extend(node.cluster.split(',').filter_map(App::of_pod));
                }
                match request.type_url.as_str() {
                    _ if !request.response_nonce.is_empty() => {}
                    url if url == ZtunnelStream::AUTHORIZATION || url == Listener::type_url() => {
                        apps.iter().for_each(|app| floor.lock().subscribe(*app, &sender));
                    }
                    _ => _ = sender.unbounded_send(response(request.type_url, Vec::new())),
                }
            }
        });
        Ok(Response::new(responses.map(Ok).boxed()))
    }
}
