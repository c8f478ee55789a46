//! Asks a server for its tools, as a client of the box's own.

use std::time::Duration;

use rmcp::model::ProtocolVersion;
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, ServiceError, serve_client_with_lifecycle};
use tokio::io::{AsyncRead, AsyncWrite};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum DiscoveryError {
    #[error("it did not start a session: {0}")]
    Start(#[from] Box<ClientInitializeError>),
    #[error("it did not list its tools: {0}")]
    List(#[from] ServiceError),
    #[error("it did not list its tools within 60 s")]
    Late,
}

/// Returns each tool's definition. `stateless` picks the revisions that have no `initialize`.
pub async fn discover(
    output: impl AsyncRead + Send + Unpin + 'static,
    input: impl AsyncWrite + Send + Unpin + 'static,
    stateless: bool,
) -> Result<Vec<serde_json::Value>, DiscoveryError> {
    let list = async {
        let lifecycle = match stateless {
            true => ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] },
            false => ClientLifecycleMode::Initialize,
        };
        let client = serve_client_with_lifecycle((), (output, input), lifecycle).await.map_err(Box::new)?;
        let tools = client.list_all_tools().await?;
        Ok(tools.iter().filter_map(|tool| serde_json::to_value(tool).ok()).collect())
    };
    tokio::time::timeout(PATIENCE, list).await.unwrap_or(Err(DiscoveryError::Late))
}
