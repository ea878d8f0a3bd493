//! The HTTP layer, through its public interface.

#[path = "../support/log.rs"]
mod log;
#[path = "../support/subscriber.rs"]
mod subscriber;

mod advice;
mod bodies;
mod body_keys;
mod company;
mod conditionals;
mod freshness;
mod invalidation;
mod keys;
mod limits;
mod overload;
mod properties;
mod revalidation;
mod routing;
mod sharing;
mod site;
mod variants;
mod warming;
