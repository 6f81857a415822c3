//! The stated limits of the CA and the webhooks.

use rbacd_testkit::{Folder, Verdict};

use crate::install::{SYSTEM, in_mesh};

const SIGN: &str = "rbacd.identity.v1.CertificateService/Sign";
const QUOTA: usize = 300;

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn requests_past_a_limit_are_refused_and_counted() {
    in_mesh(async |mesh| {
        let files = Folder::new();
        let bundle = mesh.cluster.kube.get(&["configmap", "rbacd-root-cert", "-n", SYSTEM]).await;
        let roots = files.write("roots", bundle["data"]["root-cert.pem"].as_str().unwrap());
        let post = async |port: u16, route: &str, body: &[u8], args: &[&str]| {
            let server = format!("rbacd.{SYSTEM}.svc:{port}");
            let (address, url) = (format!("{server}:127.0.0.1"), format!("https://{server}/{route}"));
            let body = format!("@{}", files.write("body", body).display());
            let fixed = ["--cacert", roots.to_str().unwrap(), "--resolve", &address, "--data-binary", &body, &url];
            mesh.replicas[0].curl(&[&fixed, args].concat()).await
        };
        let assert_counted = async |sample: &str| {
            let metrics = mesh.metrics().await;
            assert!(metrics.lines().any(|line| line == sample), "{sample} is not among:\n{metrics}");
        };

        for webhook in ["inject", "validate"] {
            for (size, status, outcome) in [((8 << 20) + 1, 413, "too_large"), (8 << 20, 400, "malformed")] {
                let headers = ["--http1.1", "--header", "content-type: application/json"];
                assert_eq!(post(15017, webhook, &vec![b'x'; size], &headers).await.0, Verdict::Status(status));
                assert_counted(&format!(
                    r#"rbacd_webhook_requests_total{{webhook="{webhook}",outcome="{outcome}"}} 1"#
                ))
                .await;
            }
        }

        let token = mesh.kubectl(&["create", "token", "default", "--audience=rbacd"]).await.stdout;
        let bearer = format!("authorization: Bearer {}", token.trim());
        let grpc = ["--http2", "--include", "--header", "content-type: application/grpc", "--header", &bearer];
        // A gRPC message starts with a flag and its length.
        let (_, answer) = post(15012, SIGN, &[0, 0, 0, 0x40, 1], &grpc).await;
        assert!(answer.contains("grpc-status: 8") && answer.contains("16384"), "{answer}");
        assert_counted(r#"rbacd_identity_refusals_total{reason="too_large"} 1"#).await;

        // The count starts anew each minute, which may be in the midst of these.
        let (_, answers) =
            post(15012, &format!("{SIGN}?[0-{}]", 2 * QUOTA), &[0; 5], &[&grpc[..], &["--no-globoff"]].concat()).await;
        let refused = answers.matches("grpc-status: 8").count();
        assert!((1..=QUOTA + 1).contains(&refused), "{refused} were refused");
        assert_counted(&format!(r#"rbacd_identity_refusals_total{{reason="too_many_requests"}} {refused}"#)).await;
    });
}
