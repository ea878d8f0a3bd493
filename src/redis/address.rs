//! Reads a URL, and finds the primary that it stands for.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    ProtocolVersion, RedisFuture, RedisResult, Value,
};

/// The servers of a URL: a primary, some nodes of a cluster, or sentinels.
#[derive(Clone)]
pub(super) struct Servers {
    /// The first is tried next. They differ only in their addresses.
    known: Vec<ConnectionInfo>,
    sentinel: Option<Sentinel>,
    /// The first server as the user named it.
    named: ConnectionAddr,
}

#[derive(Clone)]
struct Sentinel {
    service: String,
    password: Option<String>,
}

impl Servers {
    /// No error repeats the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url
            .trim()
            .split_once("://")
            .ok_or("the URL must start with redis://, rediss:// or redis+sentinel://")?;
        let scheme = scheme.to_ascii_lowercase();
        let (scheme, has_sentinels) =
            scheme.strip_suffix("+sentinel").map_or((&*scheme, false), |scheme| (scheme, true));
        let (authority, mut tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if tail.contains('@') && !scheme.contains("unix") {
            return Err("the URL has `@` after its host; write `/`, `?`, `#` or `@` in a password as %2F, %3F, %23 or %40".into());
        }
        let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));

        let mut sentinel = None;
        if has_sentinels {
            let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
            let path = path.trim_start_matches('/');
            let (service, database) = path.split_at(path.find('/').unwrap_or(path.len()));
            if service.is_empty() || !(query.is_empty() || query.starts_with("sentinel_password="))
            {
                return Err(
                    "expected redis+sentinel://HOST,HOST/SERVICE[/DB][?sentinel_password=...]"
                        .into(),
                );
            }
            let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            sentinel = Some(Sentinel {
                service: decode(service),
                password: query.split_once('=').map(|(_, it)| decode(it)),
            });
            tail = database;
        }
        if !scheme.contains("unix") {
            let query =
                tail.split('#').next().and_then(|it| it.split_once('?')).unwrap_or_default().1;
            let mut names = query.split('&').filter_map(|param| param.split('=').next());
            if let Some(name) = names.find(|name| !matches!(*name, "" | "protocol")) {
                return Err(format!(
                    "the URL's parameter {name:?} has no meaning here; for TLS write rediss://, and for a database /NUMBER"
                ));
            }
        }
        let parse = |host: &str| {
            let host = host.trim();
            let port = if has_sentinels && (host.ends_with(']') || !host.contains(':')) {
                ":26379"
            } else {
                ""
            };
            let info = format!("{scheme}://{user}{host}{port}{tail}").into_connection_info();
            let info = info.map_err(|_| "the URL is malformed; expected redis[s]://[USER:PASSWORD@]HOST[:PORT][,HOST...][/DB]")?;
            Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        };
        Ok(Self::new(hosts.split(',').map(parse).collect::<Result<_, String>>()?, sentinel))
    }

    pub fn of(client: &Client) -> Self {
        Self::new(vec![client.get_connection_info().clone()], None)
    }

    fn new(known: Vec<ConnectionInfo>, sentinel: Option<Sentinel>) -> Self {
        // Subscriptions need the pushes of RESP3. Naming the library would need one more right in an ACL.
        let adapt = |info: ConnectionInfo| {
            let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
            info.set_redis_settings(settings.set_skip_set_lib_name())
        };
        Self {
            named: known[0].addr().clone(),
            known: known.into_iter().map(adapt).collect(),
            sentinel,
        }
    }

    /// Clusters and sentinels point at addresses, which a certificate seldom lists. So an address may
    /// also prove itself by the name that the user gave.
    pub async fn connect(
        &self,
        info: ConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> RedisResult<MultiplexedConnection> {
        let connected = connect(info.clone(), config.clone()).await;
        if let (
            Err(_),
            ConnectionAddr::TcpTls { host, port, .. },
            ConnectionAddr::TcpTls { host: name, .. },
        ) = (&connected, info.addr(), &self.named)
            && let Ok(ip) = host.parse()
            && host != name
        {
            return connect(at(info.clone(), name, *port), config.set_dns_resolver(Always(ip)))
                .await;
        }
        connected
    }

    /// Connects to the server that a redirect names.
    pub async fn connect_to(&self, address: &str) -> RedisResult<MultiplexedConnection> {
        let (host, port) =
            host_and_port(address).ok_or((redis::ErrorKind::Parse, "a redirect has no port"))?;
        self.connect(at(self.known[0].clone(), host, port), AsyncConnectionConfig::new()).await
    }

    pub fn database(&self) -> i64 {
        self.known[0].redis_settings().db()
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// The next server that may be the primary.
    pub async fn candidate(&self) -> RedisResult<ConnectionInfo> {
        let info = self.known[0].clone();
        let Some(sentinel) = &self.sentinel else { return Ok(info) };
        let mut settings = redis::RedisConnectionInfo::default();
        if let Some(password) = &sentinel.password {
            settings = settings.set_password(password);
        }
        let mut connection =
            connect(info.clone().set_redis_settings(settings), AsyncConnectionConfig::new())
                .await?;
        let ask =
            redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&sentinel.service).clone();
        let primary: Option<(String, u16)> = ask.query_async(&mut connection).await?;
        let (host, port) = primary.ok_or((
            redis::ErrorKind::InvalidClientConfig,
            "the sentinel does not know the service",
        ))?;
        Ok(at(info, &host, port))
    }

    /// Moves on from a server that failed, to the one that it pointed at if any.
    pub fn pass_over(&mut self, redirect: Option<&str>) {
        match redirect.and_then(host_and_port) {
            Some((host, port)) => {
                let position = self.learn(host, port);
                self.known.rotate_left(position);
            }
            None => self.known.rotate_left(1),
        }
    }

    /// Notes the other nodes of a cluster, to ask when this one is gone.
    pub async fn explore(&mut self, connection: &mut MultiplexedConnection) {
        // Any other server refuses the command.
        let ranges: Vec<Vec<Value>> =
            redis::cmd("CLUSTER").arg("SLOTS").query_async(connection).await.unwrap_or_default();
        for node in ranges.iter().flat_map(|range| range.iter().skip(2)) {
            if let Some([Value::BulkString(host), Value::Int(port), ..]) = node.as_sequence() {
                self.learn(&String::from_utf8_lossy(host), *port as u16);
            }
        }
    }

    fn learn(&mut self, host: &str, port: u16) -> usize {
        let info = at(self.known[0].clone(), host, port);
        self.known.iter().position(|known| known.addr() == info.addr()).unwrap_or_else(|| {
            self.known.push(info);
            self.known.len() - 1
        })
    }
}

fn host_and_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host, port.parse().ok()?))
}

/// Resolves every name to one address.
struct Always(IpAddr);

impl AsyncDNSResolver for Always {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

/// `info` at another address. An empty host is the same host.
fn at(info: ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut address = info.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
        &mut address
    {
        *port = new_port;
        if !new_host.is_empty() {
            *host = new_host.to_owned();
        }
    }
    info.set_addr(address)
}

/// The library's own timeouts are off, since the caller has a deadline on everything.
async fn connect(
    info: ConnectionInfo,
    config: AsyncConnectionConfig,
) -> RedisResult<MultiplexedConnection> {
    // rustls has no way to ask whether it can find a provider, but to see if it panics.
    #[allow(deprecated, reason = "it is what redis-rs is about to call")]
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. })
        && std::panic::catch_unwind(rustls::ClientConfig::builder).is_err()
    {
        let problem = "TLS needs a rustls provider: turn on exactly one of its features `ring` and `aws_lc_rs`, or install one";
        return Err((redis::ErrorKind::InvalidClientConfig, problem).into());
    }
    let config = config.set_connection_timeout(None::<Duration>).set_response_timeout(None);
    Client::open(info)?.get_multiplexed_async_connection_with_config(&config).await
}
