/// An HTTP request without a body. Its parts go on the wire as they are, however odd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub host: String,
    pub headers: Vec<(String, String)>,
}

impl Request {
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.to_owned(), path: path.to_owned(), host: "app.test".to_owned(), headers: Vec::new() }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    pub fn post(path: &str) -> Self {
        Self::new("POST", path)
    }

    pub fn host(self, host: &str) -> Self {
        Self { host: host.to_owned(), ..self }
    }

    /// Adds a header, also if there already is one of that name.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn bearer(self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    /// Whether the HTTP/2 client can send this unchanged. It cannot send a path with a fragment or a space, for one.
    pub fn fits_http2(&self) -> bool {
        self.to_http2().is_some()
    }

    pub(super) fn to_http1(&self) -> String {
        let Self { method, path, host, headers } = self;
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{method} {path} HTTP/1.1\r\nhost: {host}\r\n{headers}\r\n")
    }

    pub(super) fn to_http2(&self) -> Option<http::Request<()>> {
        let uri = http::Uri::builder().scheme("http").authority(&*self.host).path_and_query(&self.path).build().ok()?;
        if uri.path_and_query()?.as_str() != self.path {
            return None;
        }
        let mut request = http::Request::builder().method(&*self.method).uri(uri);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request.body(()).ok()
    }
}
