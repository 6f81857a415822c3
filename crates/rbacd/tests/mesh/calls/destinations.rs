//! Destinations that come and go.

use rbacd_testkit::{
    App,
    Verdict::{Allow, Closed},
    isolated,
};
use serde_json::json;

use super::{Caller, HTTP, TCP, application, pod_port, service};

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_destination_is_released_after_its_pod_and_can_be_called_again() {
    isolated(async |_| {
        let mut caller = Caller::start(&[1, 2, 3], json!({})).await;
        let _web = App::http(pod_port(3, HTTP)).await;
        let call = async |pod| application().tcp(pod_port(pod, TCP)).await.round_trip().await;
        let mut apps = Vec::new();
        for pod in 1..=4 {
            apps.push(App::tcp(pod_port(pod, TCP)).await);
        }
        assert_eq!([call(1).await, call(2).await, call(3).await], [Allow; 3]);
        caller.set_pods(&[3]).await;
        for pod in [1, 2] {
            caller.wait_holding(pod_port(pod, TCP), false).await;
        }

        // Envoy has asked for this name before, and would not do so again.
        assert_eq!(call(1).await, Closed);
        caller.wait_holding(pod_port(1, TCP), true).await;
        let mut kept = application().http1(service(HTTP)).await;
        assert_eq!(kept.get("/").await.verdict(), Allow);

        caller.rbacd.restart().await;
        caller.wait().await;
        assert_eq!(kept.get("/").await.verdict(), Allow);
        caller.set_pods(&[1, 2, 3, 4]).await;
        assert_eq!([call(1).await, call(2).await, call(3).await, call(4).await], [Allow; 4]);

        caller.wait().await;
        caller.rbacd.kill().await;
        assert_eq!([call(1).await, call(4).await], [Allow; 2], "what it holds needs no rbacd");
    });
}
