//! Written over a bare stream, because HTTP libraries refuse or tidy the very paths that tests must send.

use std::io;

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{Link, Reply, Request, Response, ServerCertificate, Stream};
use crate::wait::in_time;

type Buffered = BufReader<Box<dyn Stream>>;

/// One HTTP/1.1 connection.
pub struct Http1Connection {
    link: Link<Buffered>,
    certificate: Option<ServerCertificate>,
}

impl Http1Connection {
    pub(super) fn new(link: Link<Box<dyn Stream>>, certificate: Option<ServerCertificate>) -> Self {
        Self { link: link.map(BufReader::new), certificate }
    }

    pub async fn send(&mut self, request: &Request) -> Reply {
        let stream = match &mut self.link {
            Ok(stream) => stream,
            Err(failure) => return failure.clone(),
        };
        match in_time("an HTTP/1.1 response", exchange(stream, request)).await {
            Ok(response) => Reply::Response(response),
            Err(error) => {
                let failure = Reply::closed(error);
                self.link = Err(failure.clone());
                failure
            }
        }
    }

    pub async fn get(&mut self, path: &str) -> Reply {
        self.send(&Request::get(path)).await
    }

    pub fn server_certificate(&self) -> Option<&ServerCertificate> {
        self.certificate.as_ref()
    }
}

async fn exchange(stream: &mut Buffered, request: &Request) -> io::Result<Response> {
    stream.write_all(request.to_http1().as_bytes()).await?;
    stream.flush().await?;
    let (status, headers) = loop {
        let (status, headers) = read_head(stream).await?;
        if !matches!(status, 100 | 102 | 103) {
            break (status, headers);
        }
    };
    let has_body = request.method != "HEAD" && !matches!(status, 101 | 204 | 304);
    let body = if has_body { read_body(stream, &headers).await? } else { Vec::new() };
    Ok(Response { status, headers, body: String::from_utf8_lossy(&body).into_owned() })
}

async fn read_head(stream: &mut Buffered) -> io::Result<(u16, HeaderMap)> {
    let mut head = Vec::new();
    loop {
        head.extend(read_line(stream).await?);
        let mut fields = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut fields);
        let progress = response.parse(&head).unwrap_or_else(|error| {
            panic!("the reply is not HTTP/1.1 ({error}): {:?}", String::from_utf8_lossy(&head));
        });
        if progress.is_complete() {
            let headers = response.headers.iter().map(|field| {
                let name = HeaderName::try_from(field.name).expect("a valid header name");
                (name, HeaderValue::try_from(field.value).expect("a valid header value"))
            });
            return Ok((response.code.expect("a complete head has a status"), headers.collect()));
        }
    }
}

async fn read_body(stream: &mut Buffered, headers: &HeaderMap) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    if headers.get("transfer-encoding").is_some_and(|encoding| encoding == "chunked") {
        while let size @ 1.. = read_chunk_size(stream).await? {
            body.extend(read_bytes(stream, size).await?);
            read_line(stream).await?;
        }
        // Trailers end with an empty line.
        while read_line(stream).await? != b"\r\n" {}
    } else if let Some(length) = headers.get("content-length") {
        let length = length.to_str().ok().and_then(|text| text.parse().ok()).expect("a numeric content-length");
        body = read_bytes(stream, length).await?;
    } else {
        stream.read_to_end(&mut body).await?;
    }
    Ok(body)
}

async fn read_chunk_size(stream: &mut Buffered) -> io::Result<usize> {
    match httparse::parse_chunk_size(&read_line(stream).await?) {
        Ok(httparse::Status::Complete((_, size))) => Ok(size as usize),
        _ => panic!("the reply has a malformed chunk"),
    }
}

async fn read_bytes(stream: &mut Buffered, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_line(stream: &mut Buffered) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line).await?;
    if line.ends_with(b"\n") { Ok(line) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
