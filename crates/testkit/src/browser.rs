use std::net::TcpListener;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::wait::{eventually, in_time};
use crate::{Folder, Process, Tool, web};

/// The key under which WebDriver names an element.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
/// Over a pipe, Chromium ends with its driver. The resolver rule keeps it from reaching beyond loopback.
const FLAGS: [&str; 12] = [
    "--headless",
    "--remote-debugging-pipe",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    "--no-proxy-server",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// Headless Chromium, driven over WebDriver. Elements are named by CSS selectors.
pub struct Browser {
    http: reqwest::Client,
    session: String,
    _driver: Process,
    _profile: Folder,
}

impl Browser {
    pub async fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).expect("a free port").port();
        let (profile, http, base) = (Folder::new(), web::client(), format!("http://127.0.0.1:{port}"));
        let driver = Process::spawn(Tool::Chromedriver.command().arg(format!("--port={port}")));
        driver.eventually("listens", async || web::fetch_ok(http.get(format!("{base}/status"))).await).await;

        let mut flags = FLAGS.map(str::to_owned).to_vec();
        flags.extend([format!("--user-data-dir={}", profile.as_str()), "--window-size=1280,900".to_owned()]);
        flags.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let wanted = json!({
            "goog:chromeOptions": {"binary": Tool::Chromium.path(), "args": flags},
            "goog:loggingPrefs": {"browser": "SEVERE"},
            "acceptInsecureCerts": true,
        });
        let mut browser = Self { http, session: format!("{base}/session"), _driver: driver, _profile: profile };
        let opened = browser.must("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session = format!("{base}/session/{}", opened["sessionId"].as_str().expect("a session id"));
        browser
    }

    pub async fn open(&self, url: &str) {
        self.must("/url", json!({"url": url})).await;
    }

    /// The result of a function body.
    pub async fn evaluate(&self, script: &str) -> Value {
        self.must("/execute/sync", json!({"script": script, "args": []})).await
    }

    /// Waits until the element is visible and shows all of `parts`, and returns its text.
    pub async fn shows(&self, selector: &str, parts: &[&str]) -> String {
        let script = "const found = document.querySelector(arguments[0]);
            return found?.checkVisibility() ? found.innerText ?? found.textContent : null";
        eventually(&format!("{selector} shows {parts:?}"), async || {
            let text = self.send("/execute/sync", json!({"script": script, "args": [selector]})).await?;
            let complete = text.as_str().filter(|text| parts.iter().all(|part| text.contains(part)));
            complete.map(str::to_owned).ok_or(text)
        })
        .await
    }

    /// Waits until a function body returns `true`.
    pub async fn until(&self, script: &str) {
        eventually(script, async || {
            let result = self.send("/execute/sync", json!({"script": script, "args": []})).await?;
            if result == true { Ok(()) } else { Err(result) }
        })
        .await;
    }

    pub async fn resize(&self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.must("/goog/cdp/execute", json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen})).await;
    }

    /// Moves the pointer to a place in the window.
    pub async fn point_at(&self, x: u64, y: u64) {
        self.pointer(json!([{"type": "pointerMove", "x": x, "y": y, "duration": 0}])).await;
    }

    /// Clicks whatever is under the pointer.
    pub async fn press(&self) {
        self.pointer(json!([{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])).await;
    }

    async fn pointer(&self, actions: Value) {
        self.must("/actions", json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]})).await;
    }

    pub async fn click(&self, selector: &str) {
        self.on_element(selector, "click", json!({})).await;
    }

    /// Replaces what a field holds.
    pub async fn fill(&self, selector: &str, text: &str) {
        self.on_element(selector, "clear", json!({})).await;
        self.on_element(selector, "value", json!({"text": text})).await;
    }

    /// Script errors, failed requests and breaches of the security policy since the last call.
    pub async fn errors(&self) -> Vec<String> {
        let entries = self.must("/se/log", json!({"type": "browser"})).await;
        entries.as_array().into_iter().flatten().map(|entry| entry["message"].to_string()).collect()
    }

    /// The whole page as a PNG.
    pub async fn screenshot(&self) -> Vec<u8> {
        let size =
            self.evaluate("const all = document.documentElement; return [all.scrollWidth, all.scrollHeight]").await;
        let clip = json!({"x": 0, "y": 0, "width": size[0], "height": size[1], "scale": 1});
        let capture = json!({"cmd": "Page.captureScreenshot", "params": {"clip": clip, "captureBeyondViewport": true}});
        let shot = self.must("/goog/cdp/execute", capture).await;
        BASE64_STANDARD.decode(shot["data"].as_str().expect("a picture")).expect("base64")
    }

    /// Tries again while the element is missing, or is replaced between being found and being used.
    async fn on_element(&self, selector: &str, action: &str, body: Value) {
        eventually(&format!("{action} on {selector}"), async || {
            let found = self.send("/element", json!({"using": "css selector", "value": selector})).await?;
            self.send(&format!("/element/{}/{action}", found[ELEMENT].as_str().unwrap_or_default()), body.clone()).await
        })
        .await;
    }

    async fn must(&self, route: &str, body: Value) -> Value {
        self.send(route, body).await.unwrap_or_else(|fault| panic!("WebDriver refused {route:?}: {}", fault["message"]))
    }

    async fn send(&self, route: &str, body: Value) -> Result<Value, Value> {
        let request = self.http.post(format!("{}{route}", self.session)).json(&body);
        let (status, text) = in_time("the browser", web::fetch(request)).await.expect("an answer from chromedriver");
        let value = serde_json::from_str::<Value>(&text).expect("JSON from chromedriver")["value"].take();
        if status == 200 { Ok(value) } else { Err(value) }
    }
}
