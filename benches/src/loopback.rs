//! Hits over loopback beside nginx and Varnish: the server on core 0, and wrk on core 1.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use axum::Router;
use axum::serve::ListenerExt;
use tower_stampede::StampedeGuardLayer;

use crate::harness::median;
use crate::peers::TTL;
use crate::workload::{Origin, Workload};

const ROUNDS: usize = 5;

#[tokio::main(flavor = "current_thread")]
pub async fn serve(port: u16, is_guarded: bool) {
    let app = Router::new().route("/", axum::routing::get(async || Origin(Workload::USUAL).await));
    let app = if is_guarded { app.layer(StampedeGuardLayer::http().ttl(TTL).build()) } else { app };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), app.with_state(()))
        .await
        .unwrap();
}

struct Server {
    name: &'static str,
    port: u16,
    child: Child,
}

impl Server {
    fn start(name: &'static str, command: impl FnOnce(u16) -> Vec<String>) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut child = Command::new("taskset")
            .args(["-c", "0"])
            .args(command(port))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(
                child.try_wait().unwrap().is_none(),
                "{name} did not start; this race needs wrk, nginx and varnishd"
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        Self { name, port, child }
    }

    fn requests_per_second(&self) -> f64 {
        let url = format!("http://127.0.0.1:{}/", self.port);
        let output = Command::new("taskset")
            .args(["-c", "1", "wrk", "-t1", "-c64", "-d2s", &url])
            .output()
            .unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(!report.contains("Non-2xx"), "{report}");
        report
            .lines()
            .find_map(|line| line.strip_prefix("Requests/sec:"))
            .expect("wrk is missing")
            .trim()
            .parse()
            .unwrap()
    }
}

impl Drop for Server {
    /// Asks, so that nginx and Varnish end their workers too.
    fn drop(&mut self) {
        _ = Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]).status();
        _ = self.child.wait();
    }
}

pub fn race() {
    let words = |line: String| line.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let own = |flag| {
        move |port: u16| {
            vec![
                std::env::current_exe().unwrap().display().to_string(),
                String::from(flag),
                port.to_string(),
            ]
        }
    };
    // In memory, and open to the users that the workers run as.
    let scratch = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .tempdir_in("/dev/shm")
        .unwrap();
    let (directory, executable) =
        (scratch.path().display(), std::env::temp_dir().join(scratch.path().file_name().unwrap()));

    let bare = Server::start("bare axum", own("--serve"));
    let origin = bare.port;
    let nginx = |port: u16| {
        let configuration = include_str!("nginx.conf")
            .replace("LISTEN", &port.to_string())
            .replace("ORIGIN", &origin.to_string());
        std::fs::write(scratch.path().join("nginx.conf"), configuration).unwrap();
        words(format!("nginx -p {directory} -c {directory}/nginx.conf"))
    };
    let varnish = |port| {
        words(format!(
            "varnishd -F -n {} -a 127.0.0.1:{port} -b 127.0.0.1:{origin} -s malloc,256m -p thread_pools=1",
            executable.display()
        ))
    };
    let servers = [
        bare,
        Server::start("tower-stampede", own("--serve-guarded")),
        Server::start("nginx", nginx),
        Server::start("Varnish", varnish),
    ];

    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| servers.each_ref().map(Server::requests_per_second)).collect();
    let rate = |index: usize| median(rounds.iter().map(|round| round[index]).collect());
    println!("\nHits over loopback, in requests a second");
    for (index, server) in servers.iter().enumerate() {
        println!("  {:<22}{:>9.0}    {:>7.2}x", server.name, rate(index), rate(index) / rate(0));
    }
    drop(servers);
    _ = std::fs::remove_dir_all(executable);
}
