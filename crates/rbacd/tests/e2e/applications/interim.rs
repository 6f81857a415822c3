use super::{Shop, Wire};
use crate::site::{HTTP, paths, policy};

fn upload(path: &str) -> String {
    format!("PUT {path} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n")
}

#[tokio::test]
async fn only_the_application_invites_a_body() {
    let shop = Shop::start().await;
    let app = shop.listen(HTTP).await;
    shop.site.apply(&[policy("admin", "DENY", paths(&["/admin"]))]).await;
    assert_eq!(shop.call(HTTP, &upload("/admin")).await.status().await, Some(403));

    let (mut caller, mut server) = (shop.call(HTTP, &upload("/large")).await, Wire::accept(&app).await);
    assert!(server.head().await.starts_with("PUT /large "));
    server.say("HTTP/1.1 413 Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").await;
    assert_eq!(caller.status().await, Some(413));

    let (mut caller, mut server) = (shop.call(HTTP, &upload("/small")).await, Wire::accept(&app).await);
    assert!(server.head().await.contains("expect: 100-continue"));
    server.say("HTTP/1.1 100 Continue\r\n\r\n").await;
    assert_eq!(caller.status().await, Some(100));
    caller.say("\r\n").await;
    assert_eq!(server.head().await, "\r\n");
    server.say("HTTP/1.1 204 No Content\r\n\r\n").await;
    assert_eq!(caller.status().await, Some(204));
}

#[tokio::test]
async fn early_hints_arrive_before_the_response() {
    let shop = Shop::start().await;
    let app = shop.listen(HTTP).await;
    let (mut caller, mut server) =
        (shop.call(HTTP, "GET / HTTP/1.1\r\nhost: a\r\n\r\n").await, Wire::accept(&app).await);
    server.head().await;
    server.say("HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\n").await;
    let hints = caller.head().await;
    assert!(hints.starts_with("HTTP/1.1 103 ") && hints.contains("link: </a.css>"), "{hints}");
    server.say("HTTP/1.1 204 No Content\r\n\r\n").await;
    assert_eq!(caller.status().await, Some(204));
}
