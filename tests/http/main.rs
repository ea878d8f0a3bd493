//! The HTTP layer, through its public interface.

#[path = "../support/feed.rs"]
mod feed;
#[path = "../support/log.rs"]
mod log;
#[path = "../support/subscriber.rs"]
mod subscriber;

mod advice;
mod bad_days;
mod bodies;
mod body_keys;
mod body_memory;
#[cfg(feature = "reqwest")]
mod clients;
mod company;
mod conditionals;
mod echo;
mod freshness;
mod invalidation;
mod keys;
mod leaks;
mod limits;
mod lists;
mod overload;
mod private;
mod properties;
mod public;
mod readers;
mod revalidation;
mod routing;
mod scopes;
mod sharing;
mod site;
mod streams;
mod streams_on_sockets;
mod variants;
mod visitors;
mod warming;
