//! The manual. It holds no code, and is the same text as the repository's `docs/`.

/// The first definition of a link is the one that holds, so those in `links.md` come before the page.
macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[doc = include_str!("links.md")]
            #[doc = include_str!($path)]
            pub mod $name {}
        )*
    };
}

pages! {
    behaviour: "../../docs/behaviour.md",
    cache: "../../docs/cache.md",
    clients: "../../docs/clients.md",
    cold_start: "../../docs/cold-start.md",
    fleet: "../../docs/fleet.md",
    grpc: "../../docs/grpc.md",
    http: "../../docs/http.md",
    keyed: "../../docs/keyed.md",
    lists: "../../docs/lists.md",
    monitoring: "../../docs/monitoring.md",
}
