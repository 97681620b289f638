# Compiled as it stands, since it runs for each tensor and each of Dynamo's guards that a call reads.
