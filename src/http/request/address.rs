//! The client's address: the headers and extensions that carry it, and a stranger's in its place.

use std::any::type_name;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

#[cfg(feature = "axum")]
use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use http::request::Parts;
use http::{Extensions, HeaderValue};
#[cfg(feature = "grpc")]
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::http::syntax::starts_with_ignore_case;

/// An address of the retired 6to4 relays (RFC 7526), which no client has. One of the ranges for
/// documentation would not do, since some libraries count those as private, and so as trusted.
const STRANGER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 88, 99, 99)), 49152);
const IP: &str = "192.88.99.99";
const IP_AND_PORT: &str = "192.88.99.99:49152";

/// A longer chain of proxies counts as this long.
const MOST_HOPS: usize = 4;

/// Each header with a stranger's value for it. `docs/lists.md` repeats the names.
const HEADERS: [(&str, &str); 21] = [
    ("x-forwarded-for", IP),
    ("x-real-ip", IP),
    ("forwarded", "for=192.88.99.99"),
    ("cf-connecting-ip", IP),
    ("cf-connecting-ipv6", "2002:c058:6363::1"),
    ("cf-pseudo-ipv4", IP),
    ("true-client-ip", IP),
    ("client-ip", IP_AND_PORT),
    ("x-client-ip", IP),
    ("x-client-port", "49152"),
    ("x-original-forwarded-for", IP),
    ("fastly-client-ip", IP),
    ("fly-client-ip", IP),
    ("cloudfront-viewer-address", IP_AND_PORT),
    ("x-azure-clientip", IP),
    ("x-azure-socketip", IP),
    ("x-appengine-user-ip", IP),
    ("x-appengine-remote-addr", IP),
    ("x-vercel-forwarded-for", IP),
    ("x-vercel-proxied-for", IP),
    ("x-envoy-external-address", IP),
];

/// tonic's `TlsConnectInfo`, which it exports by that name only together with a crypto provider.
#[cfg(feature = "grpc")]
pub(super) type TlsPeer =
    <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;

/// An extension that holds the peer's address.
struct Peer {
    name: fn() -> &'static str,
    get: fn(&Extensions) -> Option<IpAddr>,
    replace: fn(&mut Extensions) -> Option<()>,
}

macro_rules! peer {
    ($type:ty, |$it:ident| $get:expr, $replace:expr) => {
        Peer {
            name: type_name::<$type>,
            get: |extensions| extensions.get::<$type>().and_then(|$it| $get),
            replace: |extensions| extensions.get_mut::<$type>().map(|$it| $replace),
        }
    };
}

const PEERS: &[Peer] = &[
    #[cfg(feature = "axum")]
    peer!(ConnectInfo<SocketAddr>, |it| Some(it.0.ip()), it.0 = STRANGER),
    #[cfg(feature = "axum")]
    peer!(MockConnectInfo<SocketAddr>, |it| Some(it.0.ip()), it.0 = STRANGER),
    #[cfg(feature = "grpc")]
    peer!(TcpConnectInfo, |it| Some(it.remote_addr?.ip()), it.remote_addr = Some(STRANGER)),
    #[cfg(feature = "grpc")]
    peer!(
        TlsPeer,
        |it| Some(it.get_ref().remote_addr?.ip()),
        it.get_mut().remote_addr = Some(STRANGER)
    ),
    peer!(SocketAddr, |it| Some(it.ip()), *it = STRANGER),
    peer!(IpAddr, |it| Some(*it), *it = STRANGER.ip()),
];

/// One of the headers or extensions that carry an address, by its place in the two tables.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Carrier(u8);

impl Carrier {
    pub const FORWARDED_FOR: Self = Self(0);
    pub const FORWARDED: Self = Self(2);

    #[inline]
    pub(super) fn of_header(name: &str) -> Option<Self> {
        HEADERS.iter().position(|(known, _)| *known == name).map(|index| Self(index as u8))
    }

    #[inline]
    pub(super) fn of_extension(name: &str) -> Option<Self> {
        PEERS
            .iter()
            .position(|peer| (peer.name)() == name)
            .map(|index| Self((HEADERS.len() + index) as u8))
    }

    pub(super) fn name(self) -> &'static str {
        self.peer().map_or_else(|| HEADERS[usize::from(self.0)].0, |peer| (peer.name)())
    }

    fn peer(self) -> Option<&'static Peer> {
        PEERS.get(usize::from(self.0).checked_sub(HEADERS.len())?)
    }

    /// Puts the stranger's address in place of each that it holds.
    pub(super) fn replace(self, request: &mut Parts, hops: u8) {
        if let Some(peer) = self.peer() {
            (peer.replace)(&mut request.extensions);
            return;
        }
        let (name, stranger) = HEADERS[usize::from(self.0)];
        let value = match self {
            Self::FORWARDED_FOR if hops > 1 => vec![stranger; hops.into()].join(", ").into_bytes(),
            Self::FORWARDED => {
                let lines = request.headers.get_all(name).into_iter();
                let origin = lines.flat_map(|line| forwarded_pairs(line, false));
                std::iter::once(stranger.as_bytes()).chain(origin).collect::<Vec<_>>().join(&b';')
            }
            _ => return drop(request.headers.insert(name, HeaderValue::from_static(stranger))),
        };
        request.headers.insert(name, value.try_into().expect("it is made of valid values"));
    }
}

/// The carriers that a request has. An app may take the lack of one, or a short chain of proxies,
/// to mean "from inside", so only requests with equal carriers share a stranger's answer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Carriers {
    set: u32,
    /// The number of addresses in `X-Forwarded-For`.
    pub hops: u8,
    /// The port that tonic took the request on, and the kind of its address.
    listener: [u8; 3],
}

impl Carriers {
    #[inline]
    pub fn is_empty(self) -> bool {
        self.set == 0
    }

    #[inline]
    pub(super) fn add(&mut self, carrier: Carrier) {
        self.set |= 1 << carrier.0;
    }

    #[inline]
    pub(super) fn add_line(&mut self, carrier: Carrier, line: &HeaderValue) {
        self.add(carrier);
        if carrier == Carrier::FORWARDED_FOR {
            let more = line.as_bytes().split(|&byte| byte == b',').count();
            self.hops = (usize::from(self.hops) + more).min(MOST_HOPS) as u8;
        }
    }

    /// A handler may tell an internal listener from a public one. The address itself is left out, since
    /// each node of a fleet has its own.
    #[cfg(feature = "grpc")]
    #[inline]
    pub(super) fn add_listener(&mut self, extensions: &Extensions) -> Option<()> {
        (self.set >> HEADERS.len() != 0).then_some(())?;
        let tcp = extensions.get().or_else(|| extensions.get().map(TlsPeer::get_ref));
        let listener = tcp.and_then(TcpConnectInfo::local_addr)?;
        let kind = match listener.ip().to_canonical() {
            ip if ip.is_loopback() => 1,
            IpAddr::V4(ip) if ip.is_private() => 2,
            IpAddr::V6(ip) if ip.is_unique_local() => 2,
            _ => 3,
        };
        let [high, low] = listener.port().to_be_bytes();
        self.listener = [high, low, kind];
        Some(())
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Carrier> {
        (0..u32::BITS as u8).filter(move |index| self.set >> index & 1 == 1).map(Carrier)
    }

    /// Makes `key` that of the answer which a stranger gets. No header's line starts with `@`.
    #[inline]
    pub fn write_strangers_key(self, key: &mut Vec<u8>) {
        let ([a, b, c, d], [e, f, g]) = (self.set.to_be_bytes(), self.listener);
        key.extend_from_slice(&[b'@', a, b, c, d, self.hops, e, f, g]);
    }

    /// Makes `key` that of the answer which this request's address gets. The peer's port is left
    /// out, since each of a client's connections has another.
    pub fn write_own_key(self, request: &Parts, key: &mut Vec<u8>) {
        self.write_strangers_key(key);
        for carrier in self.iter() {
            match carrier.peer().map(|peer| (peer.get)(&request.extensions)) {
                Some(Some(IpAddr::V4(ip))) => key.extend(ip.to_ipv6_mapped().octets()),
                Some(Some(IpAddr::V6(ip))) => key.extend(ip.octets()),
                Some(None) => key.extend([0; 16]),
                None => request.headers.get_all(carrier.name()).into_iter().for_each(|line| {
                    key.extend_from_slice(line.as_bytes());
                    key.push(b'\r');
                }),
            }
            key.push(0);
        }
    }
}

/// The carriers that apps most often check. A request that is sent to warm the store is given them.
pub(super) fn add_usual_carriers(request: &mut Parts, is_carrier: impl Fn(&str) -> bool) {
    for (name, stranger) in HEADERS[..3].iter().filter(|(name, _)| is_carrier(name)) {
        request.headers.entry(*name).or_insert(HeaderValue::from_static(stranger));
    }
    #[cfg(feature = "axum")]
    request.extensions.get_or_insert(ConnectInfo(STRANGER));
    #[cfg(feature = "grpc")]
    request
        .extensions
        .get_or_insert(TcpConnectInfo { local_addr: None, remote_addr: Some(STRANGER) });
}

/// The pairs of `Forwarded` that are the client's and the proxies' addresses, or else the others.
/// What cannot be read as an address is among the others, and so stays in the key.
pub(super) fn forwarded_pairs(line: &HeaderValue, addresses: bool) -> impl Iterator<Item = &[u8]> {
    crate::http::syntax::split(line.as_bytes(), b",;").filter(move |pair| {
        addresses == (starts_with_ignore_case(pair, "for=") || starts_with_ignore_case(pair, "by="))
    })
}
