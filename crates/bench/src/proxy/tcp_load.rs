//! Load for an application that sends back what it gets.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    try_join,
};

pub const GIGABYTE: f64 = 1e9;
const CALLERS: usize = 8;
const BLOCK_BYTES: usize = 64 << 10;

/// Keeps a few connections full, and returns how many bytes came back.
pub async fn stream(address: SocketAddr, span: Duration) -> Result<usize> {
    let end = Instant::now() + span;
    let caller = async |_| {
        let (mut connection, mut block, mut bytes) = (open(address).await?, vec![0; BLOCK_BYTES], 0);
        while bytes == 0 || Instant::now() < end {
            exchange(&mut connection, &mut block).await?;
            bytes += BLOCK_BYTES;
        }
        anyhow::Ok(bytes)
    };
    Ok(try_join_all((0..CALLERS).map(caller)).await?.into_iter().sum())
}

/// Makes connections for one short exchange each, and returns how many.
pub async fn connect(address: SocketAddr, span: Duration) -> Result<usize> {
    let end = Instant::now() + span;
    let caller = async |_| {
        let mut connections = 0;
        while connections == 0 || Instant::now() < end {
            exchange(&mut open(address).await?, &mut [0; 16]).await?;
            connections += 1;
        }
        anyhow::Ok(connections)
    };
    Ok(try_join_all((0..CALLERS).map(caller)).await?.into_iter().sum())
}

async fn open(address: SocketAddr) -> Result<TcpStream> {
    let connection = TcpStream::connect(address).await?;
    connection.set_nodelay(true)?;
    Ok(connection)
}

/// Sends as many zeros as `answer` holds.
async fn exchange(connection: &mut TcpStream, answer: &mut [u8]) -> Result<()> {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    let (mut reader, mut writer) = connection.split();
    try_join!(writer.write_all(&ZEROS[..answer.len()]), reader.read_exact(answer)).context("a connection failed")?;
    Ok(())
}
