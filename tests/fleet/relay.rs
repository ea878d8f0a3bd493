//! A distant Redis: a relay on loopback that delays what it passes, and that can be cut.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::servers::Redis;

pub struct Relay {
    pub url: String,
    pub port: u16,
    is_cut: Arc<watch::Sender<bool>>,
}

impl Relay {
    pub async fn to(redis: &Redis, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own_port = listener.local_addr().unwrap().port();
        let url = format!("redis://127.0.0.1:{own_port}");
        let (port, (is_cut, cuts)) = (redis.port, watch::channel(false));
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let Ok(far) = TcpStream::connect(("127.0.0.1", port)).await else { continue };
                let mut cuts = cuts.clone();
                let [(from_near, to_near), (from_far, to_far)] = [near, far].map(|socket| {
                    socket.set_nodelay(true).unwrap();
                    socket.into_split()
                });
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = cuts.wait_for(|is_cut| *is_cut) => {}
                        () = pass(from_near, to_far, round_trip / 2) => {}
                        () = pass(from_far, to_near, round_trip / 2) => {}
                    }
                });
            }
        });
        Self { url, port: own_port, is_cut: is_cut.into() }
    }

    pub fn cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn pass(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (sender, mut on_the_way) = mpsc::channel(32);
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            _ = sender.send((Instant::now() + delay, buffer[..count].to_vec())).await;
        }
    };
    let write = async move {
        while let Some((due, bytes)) = on_the_way.recv().await {
            sleep_until(due).await;
            _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}
