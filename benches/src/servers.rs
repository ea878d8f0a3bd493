//! Servers in processes of their own, each on one core.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use axum::Router;
use axum::serve::ListenerExt;
use tempfile::TempDir;

pub async fn listen(port: u16, app: Router) {
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    axum::serve(listener, app.with_state(())).await.unwrap();
}

/// A command that runs `program` on `core` alone.
pub fn on_core(core: u8, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &core.to_string()]).arg(program.as_ref());
    command
}

pub struct Server {
    pub name: &'static str,
    pub port: u16,
    child: Child,
    directory: Option<TempDir>,
}

impl Server {
    /// This program, with the port after `arguments`.
    pub fn own(name: &'static str, core: u8, arguments: &[&str]) -> Self {
        let (port, mut command) = (free_port(), on_core(core, std::env::current_exe().unwrap()));
        Self::start(name, port, command.args(arguments).arg(port.to_string()), None)
    }

    /// Its cache is in memory.
    pub fn nginx(origin: u16) -> Self {
        let (port, directory) = (free_port(), directory_in("/dev/shm"));
        let (file, configuration) =
            (directory.path().join("nginx.conf"), include_str!("nginx.conf"));
        let configuration = configuration
            .replace("LISTEN", &port.to_string())
            .replace("ORIGIN", &origin.to_string());
        fs::write(&file, configuration).unwrap();
        let mut command = on_core(0, "nginx");
        command.arg("-p").arg(directory.path()).arg("-c").arg(file);
        Self::start("nginx", port, &mut command, Some(directory))
    }

    pub fn varnish(origin: u16) -> Self {
        let (port, directory) = (free_port(), directory_in(std::env::temp_dir()));
        let options = format!(
            "-F -a 127.0.0.1:{port} -b 127.0.0.1:{origin} -s malloc,256m -p thread_pools=1"
        );
        let mut command = on_core(0, "varnishd");
        command.args(options.split(' ')).arg("-n").arg(directory.path().join("work"));
        Self::start("Varnish", port, &mut command, Some(directory))
    }

    fn start(
        name: &'static str,
        port: u16,
        command: &mut Command,
        directory: Option<TempDir>,
    ) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(child.try_wait().unwrap().is_none(), "{name} did not start; is it installed?");
            std::thread::sleep(Duration::from_millis(50));
        }
        Self { name, port, child, directory }
    }

    /// The peak resident bytes of the process that serves, which for nginx and Varnish is a child.
    pub fn peak_memory(&self) -> u64 {
        let id = self.child.id().to_string();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        let peak = |id: &str| {
            let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
            line.trim_end_matches("kB").trim().parse::<u64>().ok()
        };
        children.split_whitespace().chain([&*id]).filter_map(peak).max().unwrap() << 10
    }

    /// The bytes in nginx's cache, which no process is charged for.
    pub fn cached_bytes(&self) -> u64 {
        let files =
            self.directory.iter().flat_map(|it| fs::read_dir(it.path().join("pages"))).flatten();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
    }
}

impl Drop for Server {
    /// Asks, so that nginx and Varnish end their workers too.
    fn drop(&mut self) {
        _ = Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]).status();
        _ = self.child.wait();
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// It is open to the users that workers run as.
fn directory_in(parent: impl AsRef<Path>) -> TempDir {
    tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o755))
        .tempdir_in(parent)
        .unwrap()
}
