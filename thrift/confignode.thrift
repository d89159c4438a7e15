// The part of a ConfigNode's service that an AINode calls.

include "common.thrift"

struct TAINodeLocation {
  1: required i32 aiNodeId
  2: required common.TEndPoint internalEndPoint
}

struct TNodeResource {
  1: required i32 cpuCoreNum
  2: required i64 maxMemory  // bytes
}

struct TAINodeConfiguration {
  1: required TAINodeLocation location
  2: required TNodeResource resource
}

struct TNodeVersionInfo {
  1: required string version
  2: required string buildInfo
}

struct TConfigNodeLocation {
  2: required common.TEndPoint internalEndPoint
}

// IoTDB has a request and a reply of their own for each of the two calls, with these same fields.
struct TAINodeJoinReq {
  1: required string clusterName
  2: required TAINodeConfiguration aiNodeConfiguration
  3: required TNodeVersionInfo versionInfo  // optional to IoTDB, which nonetheless fails without it
}

struct TAINodeJoinResp {
  1: required common.TSStatus status
  2: required list<TConfigNodeLocation> configNodeList
  3: optional i32 aiNodeId  // from registerAINode
}

struct TAINodeInfo {
  1: required i32 aiNodeId
  3: required string internalAddress
  4: required i32 internalPort
}

struct TShowAINodesResp {
  1: required common.TSStatus status
  2: optional list<TAINodeInfo> aiNodesInfoList
}

service IConfigNodeRPCService {
  TAINodeJoinResp registerAINode(-1: TAINodeJoinReq req)
  TAINodeJoinResp restartAINode(-1: TAINodeJoinReq req)
  TShowAINodesResp showAINodes()
}
