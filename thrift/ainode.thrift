// The service that an AINode offers to IoTDB 2.0.10 and later. earlier.thrift has what differs before that.

include "common.thrift"

struct TLoadSample {
  1: required double cpuUsageRate  // the three rates are percentages
  2: required double memoryUsageRate
  3: required double diskUsageRate
  4: required double freeDiskSpace  // bytes
}

struct TAIHeartbeatReq {
  1: required i64 heartbeatTimestamp
  2: required bool needSamplingLoad
}

struct TAIHeartbeatResp {
  1: required i64 heartbeatTimestamp  // the request's, unchanged
  2: required string status
  3: optional string statusReason
  4: optional TLoadSample loadSample
}

struct TShowAIDevicesResp {
  1: required common.TSStatus status
  2: required map<string, string> deviceIdMap  // id to type
}

struct TShowModelsReq {
  1: optional string modelId
}

struct TShowModelsResp {
  1: required common.TSStatus status
  2: optional list<string> modelIdList
  3: optional map<string, string> modelTypeMap
  4: optional map<string, string> categoryMap
  5: optional map<string, string> stateMap
}

struct TShowLoadedModelsReq {
  1: required list<string> deviceIdList  // empty means all
}

struct TShowLoadedModelsResp {
  1: required common.TSStatus status
  2: required map<string, map<string, i32>> deviceLoadedModelsMap  // device to model to instances
}

struct TRegisterModelReq {
  1: required string modelId  // up to 2.0.6, the two fields are the other way round
  2: required string uri
}

// Shapes are [rows, columns]; types are TsBlock's codes, one for each column.
struct TConfigs {
  1: required list<i32> input_shape
  2: required list<i32> output_shape
  3: required list<i8> input_type
  4: required list<i8> output_type
}

struct TRegisterModelResp {
  1: required common.TSStatus status
  2: optional TConfigs configs  // read only up to 2.0.6, as is the next
  3: optional string attributes
}

struct TDeleteModelReq {
  1: required string modelId
}

struct TLoadModelReq {
  1: required string existingModelId
  2: required list<string> deviceIdList
}

struct TUnloadModelReq {
  1: required string modelId
  2: required list<string> deviceIdList
}

struct TInferenceReq {
  1: required string modelId
  2: required binary dataset  // a TsBlock, as are all binaries here
  3: optional map<string, string> inferenceAttributes
}

struct TInferenceResp {
  1: required common.TSStatus status
  2: optional list<binary> inferenceResult
}

struct TForecastReq {
  1: required string modelId
  2: required binary inputData
  3: required i32 outputLength
  4: optional string historyCovs
  5: optional string futureCovs
  7: optional map<string, string> options
}

struct TForecastResp {
  1: required common.TSStatus status
  2: optional list<binary> forecastResult
}

// Tuning is refused, so nothing is read of its request.
struct TTuningReq {}

// IoTDB gives its arguments no field id, which makes the id -1 on the wire.
service IAINodeRPCService {
  TAIHeartbeatResp getAIHeartbeat(-1: TAIHeartbeatReq req)
  common.TSStatus stopAINode()
  TShowAIDevicesResp showAIDevices()
  TShowModelsResp showModels(-1: TShowModelsReq req)
  TShowLoadedModelsResp showLoadedModels(-1: TShowLoadedModelsReq req)
  TRegisterModelResp registerModel(-1: TRegisterModelReq req)
  common.TSStatus deleteModel(-1: TDeleteModelReq req)
  common.TSStatus loadModel(-1: TLoadModelReq req)
  common.TSStatus unloadModel(-1: TUnloadModelReq req)
  TForecastResp forecast(-1: TForecastReq req)
  TInferenceResp inference(-1: TInferenceReq req)
  common.TSStatus createTuningTask(-1: TTuningReq req)
  common.TSStatus createTrainingTask(-1: TTuningReq req)  // its name up to 2.0.6
}
