"""SettingsService."""

from steerq.v1 import settings_pb2 as pb
from steerq_server.rpc.servicer import Servicer
from steerq_server.rules.access import may_change_settings
from steerq_server.rules.callers import Principal, as_actor, as_itself


class SettingsServicer(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["SettingsService"]

    async def GetSettings(
        self, principal: Principal, request: pb.GetSettingsRequest
    ) -> pb.GetSettingsResponse:
        return await self.engine.settings.get()

    async def UpdateSettings(
        self, principal: Principal, request: pb.UpdateSettingsRequest
    ) -> pb.UpdateSettingsResponse:
        now = await self.engine.settings.update(as_itself(principal), request)
        return pb.UpdateSettingsResponse(settings=now.settings, effective=now.effective)

    async def GetPreferences(
        self, principal: Principal, request: pb.GetPreferencesRequest
    ) -> pb.GetPreferencesResponse:
        preferences = await self.engine.settings.preferences(as_actor(principal, request.actor))
        return pb.GetPreferencesResponse(preferences=preferences)

    async def UpdatePreferences(
        self, principal: Principal, request: pb.UpdatePreferencesRequest
    ) -> pb.UpdatePreferencesResponse:
        caller = as_actor(principal, request.actor)
        preferences = await self.engine.settings.update_preferences(caller, request)
        return pb.UpdatePreferencesResponse(preferences=preferences)

    async def GetCaller(
        self, principal: Principal, request: pb.GetCallerRequest
    ) -> pb.GetCallerResponse:
        return pb.GetCallerResponse(
            tenant=principal.tenant,
            subject=principal.subject,
            role=principal.role.value,
            may_update_settings=may_change_settings(principal),
        )
