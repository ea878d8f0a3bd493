//! The options of a gRPC guard.

use super::methods::{Adjustment, describe};
use super::{Grpc, Unary};
use crate::http::Names;
use crate::label::Label;
use crate::{Builder, StampedeGuardLayer};

/// What [`Builder::method`] builds: the lifetimes of one method.
#[derive(Debug)]
#[non_exhaustive]
pub struct GrpcMethod;

impl StampedeGuardLayer<Grpc> {
    /// Starts a guard for a tonic server or client, which guards `methods` and leaves all else
    /// untouched. They may be unary, or server streams that end.
    ///
    /// A call to one of them may never reach its handler, so name only those that just read.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"])
    ///     .ttl(Duration::from_secs(60))
    ///     .build();
    /// let server = tonic::transport::Server::builder().layer(guard);
    /// ```
    pub fn grpc(methods: impl IntoIterator<Item: AsRef<str>>) -> Builder<Grpc> {
        let builder = Builder::new(Grpc::new(Unary::default()));
        methods
            .into_iter()
            .fold(builder, |builder, method| builder.add("grpc", method.as_ref(), None))
    }

    /// As [`grpc`](Self::grpc), for channels alone. Then `build` can refuse a shared tier that would share
    /// nothing for lack of [`one_backend`](Builder::one_backend).
    pub fn grpc_client(methods: impl IntoIterator<Item: AsRef<str>>) -> Builder<Grpc> {
        let mut builder = Self::grpc(methods);
        builder.target.dialect.is_client = true;
        builder
    }

    /// Starts a guard for the unary methods that an encoded `FileDescriptorSet` marks with
    /// `option idempotency_level = NO_SIDE_EFFECTS`.
    pub fn grpc_from_descriptors(descriptors: impl AsRef<[u8]>) -> Builder<Grpc> {
        let builder = Self::grpc([""; 0]).describe("grpc_from_descriptors", descriptors.as_ref());
        let described = builder.target.dialect.methods.described.iter().flatten();
        let reads = described.filter(|method| {
            method.has_no_side_effects && !method.streams_requests && !method.streams_responses
        });
        let paths: Vec<_> = reads.map(|method| method.path.clone()).collect();
        paths.iter().fold(builder, |builder, path| builder.add("grpc_from_descriptors", path, None))
    }
}

/// # Methods, for gRPC
impl Builder<Grpc> {
    /// Guards a method with lifetimes of its own, which start as the guard's.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"])
    ///     .ttl(Duration::from_secs(60))
    ///     .method("/shop.Catalog/GetStock", |method| method.ttl(Duration::from_secs(2)))
    ///     .build();
    /// ```
    pub fn method(
        self,
        method: impl AsRef<str>,
        lifetimes: impl FnOnce(Builder<GrpcMethod>) -> Builder<GrpcMethod> + Send + Sync + 'static,
    ) -> Self {
        let adjust: Adjustment = Box::new(|usual| {
            let mut builder = Builder::new(GrpcMethod);
            builder.lifetimes = usual;
            let builder = lifetimes(builder);
            builder.error.map_or(Ok(builder.lifetimes), Err)
        });
        self.add("method", method.as_ref(), Some(adjust))
    }

    /// Has each call of a method that writes invalidate one tag or a list, before its response is returned.
    /// A call that is refused, as with `PERMISSION_DENIED`, invalidates nothing.
    ///
    /// ```
    /// # use tower_stampede::StampedeGuardLayer;
    /// let guard = StampedeGuardLayer::grpc(["/shop.Catalog/GetProduct"])
    ///     .invalidates("/shop.Catalog/SetPrice", ["products", "prices"])
    ///     .build();
    /// ```
    pub fn invalidates<F>(mut self, method: impl AsRef<str>, tags: impl Names<F>) -> Self {
        let tags = tags.into_names().iter().map(|tag| Label::tag(tag)).collect();
        if let Err(problem) = self.target.dialect.methods.add_write(method.as_ref(), tags) {
            self.reject("invalidates", problem);
        }
        self
    }

    /// Makes `build` refuse a named method that an encoded `FileDescriptorSet` lacks, or shows to
    /// take a stream of requests.
    pub fn check_against(self, descriptors: impl AsRef<[u8]>) -> Self {
        self.describe("check_against", descriptors.as_ref())
    }

    /// Declares that every channel that this guard wraps leads to the same backend, so that they
    /// share entries. Without it, a client's entries are not shared across a fleet either.
    ///
    /// It also leaves the host out of the key, for servers that clients call each by its own address.
    pub fn one_backend(mut self) -> Self {
        self.target.dialect.has_one_backend = true;
        self.target.ignore_host("one_backend");
        self
    }

    fn add(mut self, option: &'static str, method: &str, adjustment: Option<Adjustment>) -> Self {
        if let Err(problem) = self.target.dialect.methods.add(method, adjustment) {
            self.reject(option, problem);
        }
        self
    }

    fn describe(mut self, option: &'static str, descriptors: &[u8]) -> Self {
        match describe(descriptors) {
            Ok(methods) => {
                self.target.dialect.methods.described.get_or_insert_default().extend(methods)
            }
            Err(problem) => self.reject(option, problem),
        }
        self
    }
}
